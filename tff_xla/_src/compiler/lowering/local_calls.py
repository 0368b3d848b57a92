"""Calls local computations in traced code, on padded arrays and without effects.

A check, an unseeded random number or the clock becomes pure code that updates an
`effects.State`. Each client, and the server, carries such a state through its calls.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.compiler.lowering import derivatives, error_codes
from tff_xla._src.compiler.lowering.error_codes import SERVER
from tff_xla._src.compiler.lowering.program_primitive import Body
from tff_xla._src.compiler.planning.plan import Call, Step, Var
from tff_xla._src.frontends.local_computation import LocalComputation, final
from tff_xla._src.passes import effects, padding, repairs
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import pytrees

Env = dict[Var, PyTree]


class StepNotCompilableError(Exception):
    """Tells the caller which steps to run stepwise, and why."""

    def __init__(self, causes: dict[Step, str]) -> None:
        super().__init__(*causes.values())
        self.causes = causes


@contextlib.contextmanager
def blame(step: Step) -> Iterator[None]:
    """Names `step` as the part that cannot be compiled, if the block finds one."""
    try:
        yield
    except errors.NotCompilableError as error:
        raise StepNotCompilableError({step: str(error)}) from error


@dataclasses.dataclass(frozen=True)
class EffectSource:
    """What all the effect scopes of a program share."""

    entropy: Array  # The call's random bits and its time; see `effects.initial_state`.
    failures: effects.Failures
    streams: Iterator[int]  # Numbers the scopes, so that each draws other bits.
    drawing: list[str] | None  # If given, gets the steps that need the entropy.
    # If given, JAX may differentiate the local computations, and this rule lowers their
    # equations afterwards.
    late_rule: jaxprs.Rule | None

    @property
    def differentiable(self) -> bool:
        return self.late_rule is not None

    def loop(self, step: Body, initial: PyTree, length: Array, capacity: int) -> PyTree:
        """Folds `step(state, i)` over the `i` below `length`, at most `capacity`."""
        if self.differentiable:
            return sequences.fold(step, initial, length, capacity)
        if capacity == 1:
            # XLA would know `i`, and run the step's own loops even if `length` is 0.
            first = np.int32(0)
            return lax.cond(length > 0, lambda x: step(x, first), lambda x: x, initial)
        return lax.fori_loop(np.int32(0), length, lambda i, x: step(x, i), initial)


class EffectScope:
    """The local computations that one client, or the server, runs in turn."""

    def __init__(
        self,
        source: EffectSource,
        client: ArrayLike = SERVER,
        turn: ArrayLike = 0,
        rule: jaxprs.Rule = repairs.repaired,
    ) -> None:
        """If a traced loop starts the scope anew, its `turn` keeps the draws apart."""
        stream, on_server = next(source.streams), client is SERVER
        state = effects.initial_state(source.entropy, stream, client, on_server)
        self._state = state._replace(draws=jnp.asarray(turn, np.uint32) << 16)
        self._source, self._client, self._rule = source, client, rule

    def run(self, calls: Sequence[Call], env: Env) -> None:
        """Adds the results of `calls` to `env`."""
        for call in calls:
            with blame(call):
                inputs = [env[var] for var in call.inputs]
                results = self.call(call.local_comp, inputs, call.outputs)
            env.update(zip(call.outputs, results, strict=True))

    def call(
        self, local_comp: LocalComputation, inputs: list[PyTree], step: Hashable = None
    ) -> list[PyTree]:
        """Returns the results of `local_comp`. `step` tells this call from others."""
        # What depends on a symbolic size cannot outlive the trace as it is.
        whole = not any(map(padding.is_padded, inputs))

        def body(*opened: PyTree) -> list[PyTree]:
            with effects.turns.in_step(step):
                with final(not self._source.differentiable):
                    out = local_comp.function(list(map(pytrees.from_pytree, opened)))
                return [pytrees.as_pytree(x, lazy=whole, keep_known=whole) for x in out]

        return self._apply(local_comp.name, body, inputs)

    def evaluated(self, step: Step, value: PyTree) -> PyTree:
        """Returns a value as plain arrays, which a loop or a buffer can hold."""
        if isinstance(value, pytrees.Static) and value.value.dtype != object:
            return jnp.asarray(value.value)
        if not isinstance(value, sequences.LazySequence | sequences.StackedSequence):
            return value
        with blame(step):
            return self._apply(step.name, lambda x: pytrees.tabulate(x.open()), [value])

    def _apply(self, name: str, body: Body, inputs: list[PyTree]) -> PyTree:
        failures, drawing = self._source.failures, self._source.drawing

        def pure(state: effects.State, inputs: list[PyTree]) -> PyTree:
            fn: Body = functools.partial(pytrees.expand, body, inputs)
            if drawing is not None:
                fn, draws = effects.find_draws(fn, seeded=True)
                drawing.extend([name] * draws)
            return effects.discharge(fn, state, failures, self._rule)

        if (rule := self._source.late_rule) is not None:
            pure = functools.partial(derivatives.call, name, pure, body, rule)
        self._state, result = pure(self._state, inputs)
        return result

    def error_code(self) -> jax.Array:
        """Returns who failed a check and which, if any."""
        return error_codes.of(self._client, self._state.failure)
