"""`jax_debug_nans` and `jax_debug_infs`: finds the step and the client to blame.

As under `jax.jit`, only a result raises the alarm. JAX's own check would also see
padding and idle slots, and what a later step masks.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.compiler.planning.plan import Call, Step, Var, makers
from tff_xla._src.runtime.client_data import per_client
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.runtime.execution import stepwise
from tff_xla._src.runtime.execution.plan_runner import Runner
from tff_xla._src.runtime.execution.stepwise import Env
from tff_xla._src.values import sequences

Test = Callable[[np.ndarray], np.ndarray]  # Marks the bad elements.
Found = list[tuple[Var, int | None]]  # Variables with a bad value, and on which client.

_CHECKS = {"nan": (jax.debug_nans, np.isnan), "inf": (jax.debug_infs, np.isinf)}


def wanted() -> bool:
    """Tells whether the user has asked for either check."""
    return jax.debug_nans.value or jax.debug_infs.value


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Turns JAX's own checks off."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield


def run(runner: Runner, env: Env, count: int) -> Env:
    """As `runner.run`, but raises `FloatingPointError` for a bad result."""
    chosen = {name: test for name, (flag, test) in _CHECKS.items() if flag.value}
    with unchecked():
        made = runner.run(env, count)
        for name, test in chosen.items():
            if any(_holds(value, test) for value in made.values()):
                raise _explained(runner, env, count, name)
    return made


def _holds(value: Any, test: Test) -> bool:
    if isinstance(value, per_client.PerClient):
        return any(_holds(x, test) for x in per_client.members(value, len(value)))
    if isinstance(value, sequences.Listed):
        return any(_holds(x, test) for element in value.elements for x in element)
    floating = jnp.issubdtype(value.dtype, jnp.inexact)
    return floating and bool(test(multihost.fetch(value)).any())


def _explained(runner: Runner, env: Env, count: int, name: str) -> FloatingPointError:
    """Runs the plan again, keeping every value, and follows the bad one back."""
    plan, (_, test) = runner.plan, _CHECKS[name]
    env, made_by = runner.all_values(env, count), makers(plan.steps)

    def bad(among: Sequence[Var], client: int | None, test: Test) -> Found:
        """Looks at one client, or else finds the first; then at the shared values."""
        own = [var for var in among if var.per_client]
        for i in range(count) if client is None else [client]:
            pairs = zip(own, stepwise.own(own, env, i), strict=True)
            if culprits := [var for var, x in pairs if _holds(x, test)]:
                return [(var, i) for var in culprits]
        shared = [var for var in among if not var.per_client]
        pairs = zip(shared, stepwise.own(shared, env), strict=True)
        return [(var, None) for var, x in pairs if _holds(x, test)]

    if not (found := bad(plan.outputs, None, test)):
        return FloatingPointError(
            f"invalid value ({name}) encountered in a result, but not in a second run."
        )
    while made := [(var, client) for var, client in found if var in made_by]:
        var, client = made[0]
        step = made_by[var]
        found = bad(step.inputs, client, test)
        if not found and not isinstance(step, Call):  # As in a sum of inf and -inf.
            found = bad(step.inputs, None, lambda x: ~np.isfinite(x))
            client = found[0][1] if found else None
            found = []
    message = f"invalid value ({name}) encountered in {step.name}"
    if found:
        client = found[0][1]
        message += ", which was given one in the argument of the call"
    place = "" if client is None else f"On client {client}: "
    error = FloatingPointError(f"{place}{message}.")
    if not found:
        error.__cause__ = _first_operation(step, env, client or 0, name)
    return error


def _first_operation(step: Step, env: Env, client: int, name: str) -> Exception | None:
    """Returns JAX's own error, whose traceback leads to the user's line."""
    if not isinstance(step, Call) or step.local_comp.is_remote:
        return None
    values = stepwise.own(step.inputs, env, client)
    flag, _ = _CHECKS[name]
    try:
        with jax.disable_jit(), flag(True):
            stepwise.call(step.local_comp, values)
    except FloatingPointError as error:
        return error
    return None
