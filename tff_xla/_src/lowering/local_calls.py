"""Calls leaves in traced code: padded exactly, and with their effects made pure."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects, errors, jaxprs, padding, rewrites, sequences
from tff_xla._src.compiler.plan import Call, Step, Var
from tff_xla._src.local_computation import LocalComputation
from tff_xla._src.lowering import derivatives, error_codes
from tff_xla._src.sequences import pytrees


class StepNotCompilableError(Exception):
    """Tells the runtime which steps to run stepwise, and why."""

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
class Source:
    """Starts threads, each with its own randomness."""

    entropy: Any
    failures: effects.Failures
    streams: Iterator[int]
    drawing: list[str] | None = None  # If given, gets the steps that need the entropy.
    # If given, JAX may differentiate the leaves, and this lowers their equations.
    late_rule: jaxprs.Rule | None = None

    @property
    def differentiable(self) -> bool:
        return self.late_rule is not None

    def thread(self, client: Any = error_codes.SERVER, draw: Any = 0) -> "EffectScope":
        stream, on_server = next(self.streams), client is error_codes.SERVER
        state = effects.initial_state(self.entropy, stream, client, on_server)
        # Threads that one traced loop starts anew must not repeat their draws.
        state = state._replace(draws=jnp.asarray(draw, np.uint32) << 16)
        return EffectScope(state, self, client)

    def loop(self, step: Any, initial: Any, length: Any, capacity: int) -> Any:
        """Folds `step(state, i)` over the `i` below `length`, at most `capacity`."""
        if self.differentiable:
            return sequences.fold(step, initial, length, capacity)
        return lax.fori_loop(np.int32(0), length, lambda i, x: step(x, i), initial)


class EffectScope:
    """The leaves that one client, or the server, runs in turn."""

    def __init__(self, state: effects.State, source: Source, client: Any) -> None:
        self._state, self._source, self._client = state, source, client

    def run(self, calls: Sequence[Call], env: dict[Var, Any]) -> None:
        """Adds the sealed results of `calls` to `env`."""
        for call in calls:
            with blame(call):
                inputs = [env[var] for var in call.inputs]
                results = self.call(call.local_comp, inputs, call.outputs)
            env.update(zip(call.outputs, results, strict=True))

    def call(
        self, local_comp: LocalComputation, inputs: Sequence[Any], step: Any = None
    ) -> list[Any]:
        """Returns the sealed results of `leaf` on sealed inputs. `step` is any key."""
        # What depends on a symbolic size cannot outlive the trace as it is.
        whole = not any(map(padding.is_padded, inputs))

        def body(*opened: Any) -> list[Any]:
            with effects.turns.in_step(step):
                return [
                    pytrees.as_pytree(value, lazy=whole, keep_known=whole)
                    for value in local_comp.function(
                        list(map(pytrees.from_pytree, opened))
                    )
                ]

        return self._apply(local_comp.name, body, inputs)

    def evaluated(self, step: Step, value: Any) -> Any:
        """Returns a sealed value as plain arrays, which a loop or a buffer can hold."""
        if isinstance(value, pytrees.Static) and value.value.dtype != object:
            return jnp.asarray(value.value)
        if not isinstance(value, sequences.LazySequence | sequences.StackedSequence):
            return value
        with blame(step):
            return self._apply(
                step.name, lambda sealed: sequences.tabulate(sealed.open()), [value]
            )

    def _apply(self, name: str, body: Any, inputs: Sequence[Any]) -> Any:
        failures, drawing = self._source.failures, self._source.drawing

        def pure(state: effects.State, inputs: Sequence[Any]) -> Any:
            fn: Any = functools.partial(pytrees.expand, body, inputs)
            if drawing is not None:
                fn, draws = effects.find_draws(fn)
                drawing.extend([name] * draws)
            return effects.discharge(fn, state, failures, rewrites.repaired)

        if (rule := self._source.late_rule) is not None:
            pure = functools.partial(derivatives.call, name, pure, body, rule)
        self._state, result = pure(self._state, inputs)
        return result

    def error_code(self) -> jax.Array:
        """Returns who failed a check and which, if any."""
        return error_codes.of(self._client, self._state.failure)
