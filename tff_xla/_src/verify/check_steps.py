"""Checks each step of a plan on the values that the compiled program gave it.

So rounding does not grow from step to step, and a mean does not hide a wrong client.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src import effects, errors
from tff_xla._src.client_data import per_client
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler.plan import Aggregate, Call, Plan, Reduce, Step, Var
from tff_xla._src.contexts import dry_run
from tff_xla._src.devices import meshes
from tff_xla._src.execution import debug_nans, plan_runner, stepwise
from tff_xla._src.sequences import pytrees
from tff_xla._src.verify import tolerances

_NUDGED_RUNS = 4

Env = dict[Var, Any]


def verify(computation: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Returns `computation(*args)`, after checking it against eager, unpadded leaves.

    Raises `AssertionError`, naming the first leaf and client, if the two differ by
    more than rounding. A leaf that differs because it draws unseeded random numbers
    or reads the clock gets a `RuntimeWarning` instead.

    >>> import federated_language as fl
    >>> @fl.federated_computation(fl.FederatedType(np.float32, fl.CLIENTS))
    ... def mean(x):
    ...     return fl.federated_mean(x)
    >>> print(verify(mean, [1.0, 2.0]))
    1.5
    """
    dry_run.require_computation(computation, "verify")
    context, unchecked = dry_run.context(), list[str]()
    computation, argument = dry_run.capture(computation, args, kwargs)
    program = context.program(computation, argument)

    def check(env: Env, made: Env, count: int) -> None:
        with debug_nans.unchecked():
            comparison = _Comparison(program.runner.plan, context.devices, env, count)
            unchecked.extend(comparison.run(made))

    result = program(argument, context.default_num_clients, check)
    if unchecked:
        warnings.warn(
            f"`verify` could not check {', '.join(dict.fromkeys(unchecked))}: no two "
            "runs agree on unseeded random numbers or on the time. Pass a seed.",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


class _Comparison:
    """Compiles a plan once more, keeping every value."""

    def __init__(
        self, plan: Plan, devices: meshes.Devices, env: Env, count: int
    ) -> None:
        self._makers = {var: step for step in plan.steps for var in step.outputs}
        self._steps, self._count = plan.steps, count
        everything = Plan(plan.inputs, plan.steps, tuple(self._makers))
        kept = plan_runner.Runner(everything, devices, lambda _: None).run(env, count)
        self._env = env | kept

    def run(self, results: Env) -> Iterator[str]:
        """Raises at the first difference, and yields the steps that it cannot check."""
        for step in self._steps:
            for client in self._places(step):
                want = self._eager(step, client)
                if not _first_difference(step, client, self._env, want):
                    continue
                if self._draws(step, client):
                    yield step.name
                    break
                self._require(step, client, self._env, want, "when it runs eagerly")
        # Keeping every value makes another program, in which a fault may not show.
        for var, value in results.items():
            step = self._makers[var]
            for client in self._places(step):
                want = self._kept(step, client)
                if not _first_difference(step, client, {var: value}, want):
                    continue
                sources = plans.needed_for(self._steps, [var])
                if drawing := next(filter(self._draws_anywhere, sources), None):
                    yield drawing.name
                    break
                self._require(step, client, {var: value}, want, "from verified inputs")

    def _places(self, step: Step) -> Sequence[int | None]:
        on_each = isinstance(step, Call) and step.per_client
        return range(self._count) if on_each else [None]

    def _require(
        self, step: Step, client: int | None, got: Env, want: Env, source: str
    ) -> None:
        """Raises, unless the step magnifies rounding enough to explain a difference."""
        nearby: list[Env] = []
        first, second = self._eager(step, client), self._eager(step, client)
        if not _first_difference(step, client, first, second):  # No side effects.
            for rng in np.random.default_rng(0).spawn(_NUDGED_RUNS):
                with contextlib.suppress(errors.CheckError):  # It may cross a bound.
                    nearby.append(self._eager(step, client, rng))
        if fault := _first_difference(step, client, got, want, nearby):
            raise _error(step, client, fault, source)

    def _kept(self, step: Step, client: int | None) -> Env:
        values = stepwise.own(step.outputs, self._env, client or 0)
        return dict(zip(step.outputs, values, strict=True))

    def _eager(
        self, step: Step, client: int | None, rng: np.random.Generator | None = None
    ) -> Env:
        if client is None:
            env, count = {var: self._env[var] for var in step.inputs}, self._count
        else:
            values = stepwise.own(step.inputs, self._env, client)
            env, count = dict(zip(step.inputs, values, strict=True)), 1
        if rng is not None:
            env = {var: _nudged(var, value, rng) for var, value in env.items()}

        def run() -> list[Any]:
            if not isinstance(step, Call):
                return stepwise.run(step, env, count)
            with effects.turns.in_step(step.outputs), effects.turns.on_client(client):
                return stepwise.call(step.local_comp, stepwise.own(step.inputs, env))

        try:
            with jax.disable_jit():
                values = run()
        except Exception:  # Such as a `scan` of no steps, which JAX can only trace.
            values = run()
        return dict(zip(step.outputs, values, strict=True))

    def _draws_anywhere(self, step: Step) -> bool:
        return any(self._draws(step, client) for client in self._places(step))

    def _draws(self, step: Step, client: int | None) -> bool:
        """Tells whether a step's result needs fresh bits or the clock."""
        if isinstance(step, Reduce) or (
            isinstance(step, Aggregate) and not self._count
        ):
            return False
        inputs, local_comp = step.inputs, step.leaves[0]
        if isinstance(step, Aggregate):
            inputs = step.zero + step.members + step.accumulate_captured
        values = list(map(stepwise.local, stepwise.own(inputs, self._env, client or 0)))
        try:
            traced = effects.find_draws(lambda: _sealed(local_comp.function(values)))
        except errors.NotCompilableError:
            return True  # Both runs were eager, so only chance can set them apart.
        return traced[1]


def _sealed(values: Sequence[Any]) -> list[Any]:
    return list(map(pytrees.as_pytree, values))


def _nudged(var: Var, value: Any, rng: np.random.Generator) -> Any:
    if not isinstance(value, per_client.PerClient):
        return tolerances.nudged(value, rng)
    members = per_client.members(value, len(value))
    return per_client.HostData.of(
        var.type, [tolerances.nudged(x, rng) for x in members]
    )


def _first_difference(
    step: Step, client: int | None, got: Env, want: Env, nearby: Sequence[Env] = ()
) -> str | None:
    for number, var in enumerate(step.outputs):
        if var in got:
            [value] = stepwise.own([var], got, client or 0)
            if found := tolerances.difference(
                value, want[var], [x[var] for x in nearby]
            ):
                return f"{found}, in its result {number}"
    return None


def _error(step: Step, client: int | None, fault: str, other: str) -> Exception:
    message = (
        f"{step.name} gives other numbers in the compiled call than {other}: {fault}. "
        "Unless that is the rounding of a sum that cancels, or it has side effects in "
        "Python, such as a draw from `np.random`, "
        "this is a fault in tff_xla. Under `jax.disable_jit()` the call runs eagerly."
    )
    place = "" if client is None else f"On client {client}: "
    return errors.DisagreementError(place + message)
