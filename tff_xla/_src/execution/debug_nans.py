"""`jax_debug_nans` and `jax_debug_infs`: finds the step and the client to blame.

As under `jax.jit`, only a result raises the alarm. JAX's own check would also see
padding and idle slots, and what a later step masks.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import sequences
from tff_xla._src.client_data import per_client
from tff_xla._src.compiler.plan import Call, Plan, Step, Var
from tff_xla._src.devices import meshes, multihost
from tff_xla._src.execution import plan_runner, stepwise

Env = dict[Var, Any]
Test = Callable[[np.ndarray], Any]


def wanted() -> bool:
    """Tells whether the user has asked for either check."""
    return jax.debug_nans.value or jax.debug_infs.value


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Turns JAX's own checks off."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def run(main: plan_runner.Runner, devices: meshes.Devices, env: Env, count: int) -> Env:
    """As `main.run`, but raises `FloatingPointError` for a bad result."""
    tests = {"nan": (jax.debug_nans, np.isnan), "inf": (jax.debug_infs, np.isinf)}
    chosen = {name: test for name, (flag, test) in tests.items() if flag.value}
    with unchecked():
        made = main.run(env, count)
        for name, test in chosen.items():
            if any(_holds(value, test) for value in made.values()):
                raise _explained(main.plan, devices, env, count, name, test)
    return made


def _holds(value: Any, test: Test) -> bool:
    if isinstance(value, per_client.PerClient):
        return any(_holds(x, test) for x in per_client.members(value, len(value)))
    if isinstance(value, sequences.Listed):
        return any(_holds(x, test) for element in value.elements for x in element)
    floating = jnp.issubdtype(value.dtype, jnp.inexact)
    return floating and bool(test(multihost.fetch(value)).any())


def _explained(
    plan: Plan, devices: meshes.Devices, env: Env, count: int, name: str, test: Test
) -> FloatingPointError:
    """Runs the plan again, keeping every value, and follows the bad one back."""
    makers = {var: step for step in plan.steps for var in step.outputs}
    everything = Plan(plan.inputs, plan.steps, tuple(makers))
    env = env | plan_runner.Runner(everything, devices, lambda _: None).run(env, count)

    def bad(among: Any, client: int | None, test: Test) -> list[tuple[Var, Any]]:
        for i in range(count) if client is None else [client]:
            own = [v for v in among if v.per_client]
            values = stepwise.own(own, env, i)
            if found := [
                (v, i) for v, x in zip(own, values, strict=True) if _holds(x, test)
            ]:
                return found
        return [(v, None) for v in among if not v.per_client and _holds(env[v], test)]

    if not (found := bad(plan.outputs, None, test)):
        return FloatingPointError(
            f"invalid value ({name}) encountered in a result, but not in a second run."
        )
    while made := [(var, client) for var, client in found if var in makers]:
        var, client = made[0]
        step = makers[var]
        found = bad(step.inputs, client, test)
        if not found and not isinstance(step, Call):  # As in a sum of inf and -inf.
            found = bad(step.inputs, None, lambda x: ~np.isfinite(x))
            client = found[0][1] if found else None
            found = []
    message = f"invalid value ({name}) encountered in {step.name}"
    if found:
        client = found[0][1]
        message += ", which was given one in the argument of the call"
    error = FloatingPointError(
        f"{message}." if client is None else f"On client {client}: {message}."
    )
    if not found:
        error.__cause__ = _first_operation(step, env, client, name)
    return error


def _first_operation(
    step: Step, env: Env, client: int | None, name: str
) -> FloatingPointError | None:
    """Returns JAX's own error, whose traceback leads to the user's line."""
    if not isinstance(step, Call) or step.local_comp.for_clients:
        return None
    values = stepwise.own(step.inputs, env, client or 0)
    flag = jax.debug_nans if name == "nan" else jax.debug_infs
    try:
        with jax.disable_jit(), flag(True):
            stepwise.call(step.local_comp, values)
    except FloatingPointError as error:
        return error
    return None
