"""Holds a function to what it meant when it was defined.

TFF traces a local computation once. Ours must be traced again for the sizes of each
call, and by then Python's state has moved on. So the first trace is kept. For fixed
shapes it is all that a call needs, and mostly for a client's loop over its data too.
Otherwise the function is traced for its type once more, and runs only if that gives the
same jaxpr and constants. If not, the first trace is replayed at the call's sizes, and
where it does not hold for them the call fails.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import federated_language as fl
import jax
from jax.extend import core

from tff_xla._src.base import compat, errors, jaxprs
from tff_xla._src.frontends.jax import closures, environment, replay, signature, traces
from tff_xla._src.frontends.local_computation import final, is_final
from tff_xla._src.passes import effects
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue

# Settings that change a jaxpr. A user may set them around a call, as with `jax.jit`.
_SETTINGS: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)
# JAX's caches are keyed by this context, so a new value makes `jit` trace again.
_epoch = jax.make_user_context()


class Definition:
    """A function of flat values, which is traced as it is defined.

    Attributes:
        hashed: The hashes of that trace.
    """

    def __init__(
        self,
        name: str,
        function: traces.Function,
        parameter: fl.Type | None,
        trials: Sequence[signature.Trial],
        x64: bool,
    ) -> None:
        types = structures.flat_types(parameter)
        self._name, self._function, self._x64 = name, function, x64
        self._settings = [setting.value for setting in _SETTINGS]
        self._mesh = jax.sharding.get_abstract_mesh()
        self._verdict: tuple[object, bool] = None, False  # For the last call.
        # Where no trace holds for all sizes, one at a large size shows the most.
        examples = [trial.example for trial in trials[2::-1] if trial.example]
        ways = list(traces.ways(types, examples))
        if (first := trials[0].trace) is None:
            self._way, first = _first(function, ways)
        else:
            self._way = ways[0]
        results = structures.flat_types(trials[0].result)
        is_lazy = any(isinstance(t, fl.SequenceType) for t in results)
        self._may_be_cached = _calls_users_functions(first)
        with self._as_defined():
            if self._may_be_cached:
                first = self._way(function)
            self.hashed = first.hashed()
        tensors = [t for t in types if isinstance(t, fl.TensorType)]
        has_fixed_tensors = first.is_general and all(
            None not in t.shape for t in tensors
        )
        self._is_fixed = has_fixed_tensors and len(tensors) == len(types)
        # A sequence among the results would be replayed later, when it is too late to
        # run the Python code instead.
        self._only_reduces = has_fixed_tensors and not (self._is_fixed or is_lazy)
        self._first = first

    def __call__(self, values: Sequence[FlatValue]) -> Sequence[FlatValue]:
        if self._is_fixed and self._is_traced_alike():
            with contextlib.suppress(replay.DoesNotServeError):
                return self._replay(values)
        if self._only_reduces and is_final.get() and self._is_traced_alike():
            # Whatever goes wrong, the Python code either avoids it or explains it.
            with contextlib.suppress(Exception):
                return self._replay_whole(values)
        if self._is_unchanged():
            return self.as_written(values)
        try:
            return self._replay(values)
        except replay.DoesNotServeError:
            raise self._changed() from None

    def as_written(self, values: Sequence[FlatValue]) -> Sequence[FlatValue]:
        """Runs the Python code, whatever has changed."""
        with closures.checked(), final(False):
            return self._function(values)

    def require_unchanged(self) -> None:
        """Raises unless the function still gives its first trace."""
        if not self._is_unchanged():
            raise self._changed()

    def _is_traced_alike(self) -> bool:
        """Tells whether this call is traced with the settings of the first trace.

        An eager call runs the Python code, so that a debugger stops in it. The mesh
        counts as a setting, since some libraries trace other code under one.
        """
        mesh = jax.sharding.get_abstract_mesh()
        return (
            compat.is_tracing()
            and self._settings == [setting.value for setting in _SETTINGS]
            and not (mesh.auto_axes or mesh.explicit_axes or not self._mesh.empty)
        )

    def _replay(self, values: Sequence[FlatValue]) -> list[FlatValue]:
        with self._as_defined():
            if self._first.hashed().result() != self.hashed.result():
                raise replay.DoesNotServeError
        with environment.user_code(self._x64):
            return [environment.lazily(x, self._x64) for x in self._first(values)]

    def _replay_whole(self, values: Sequence[FlatValue]) -> list[FlatValue]:
        """As `_replay`, but a failure leaves no part of it in the caller's trace."""
        if any(isinstance(x, sequences.Listed) for x in values):
            raise replay.DoesNotServeError
        results: list[Any] = []

        def unknown() -> dict[int, Any]:
            results.extend(self._replay(values))
            return {i: x for i, x in enumerate(results) if i not in self._first.known}

        traced, consts = jaxprs.trace(unknown)
        made = traced(consts)
        return [made.get(i, x) for i, x in enumerate(results)]

    def _is_unchanged(self) -> bool:
        call, (checked_in, verdict) = effects.turns.this_call(), self._verdict
        if call is None or call is not checked_in:
            with self._as_defined(), closures.checked():
                try:
                    now = self._way(self._function)
                except Exception:
                    now = None
                verdict = (
                    now is not None and now.hashed().result() == self.hashed.result()
                )
            self._verdict = call, verdict
        return verdict

    @contextlib.contextmanager
    def _as_defined(self) -> Iterator[None]:
        """Gives a trace the settings of the first one."""
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, self._settings, strict=True):
                stack.enter_context(setting(value))
            # JAX refuses to replace a mesh by one of another size, so clear it first.
            for mesh in jax.sharding.AbstractMesh((), ()), self._mesh:
                stack.enter_context(jax.sharding.use_abstract_mesh(mesh))
            if self._may_be_cached:  # Each epoch adds entries to JAX's caches.
                stack.enter_context(_epoch(object()))
            stack.enter_context(final(False))
            with environment.user_code(self._x64), jax.disable_jit(False):
                yield

    def _changed(self) -> errors.ChangedError:
        return errors.ChangedError(
            f"`{self._name}` has changed since it was defined: it has to be traced "
            "again, and no longer gives the same operations and constants. Something "
            "that it reads is different, such as a variable of a library, a file or a "
            "random generator. Define it after the change, or pass the value as an "
            "argument."
        )


def _first(
    function: traces.Function, ways: Sequence[traces.Way]
) -> tuple[traces.Way, traces.Trace]:
    *general, last = ways
    for way in general:
        with contextlib.suppress(Exception):
            return way, way(function)
    return last, last(function)


def _calls_users_functions(trace: traces.Trace) -> bool:
    """Tells whether `jit`, `scan` or their like may have a trace of the user's code."""
    return any(
        closures.is_users_file(compat.file_of(inner))
        for eqn in jaxprs.walk(trace.jaxpr)
        for inner in core.jaxprs_in_params(eqn.params)
    )
