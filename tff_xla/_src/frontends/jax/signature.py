"""Finds the result type of a user's function, by tracing it at concrete sizes.

Ordinary code such as `len(x)` cannot be traced with symbolic sizes. A size of the
result is unknown if it differs between traces.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import errors, jaxprs, sequences, structures
from tff_xla._src.frontends.jax import closures, conversions, environment, needed_sizes
from tff_xla._src.jaxprs.fingerprints import Hasher
from tff_xla._src.local_computation import LocalComputation
from tff_xla._src.sequences import FlatValue
from tff_xla._src.types import PyTree

# Each gives an unknown size, from the number of its tensor and of its axis.
Sizes = Callable[[int, int], int]


def _all(size: int) -> Sizes:
    return lambda tensor, axis: size


_TRIALS: list[Sizes] = [
    *map(_all, (2, 13, 257, 1)),
    lambda tensor, axis: 96 + 5 * axis,
    lambda tensor, axis: 96 + 5 * tensor,
]
_SPARE_SIZES = (3, 8, 32, 784, 1024)  # For code that rejects those.

Body = Callable[[list[FlatValue]], PyTree]


@dataclasses.dataclass(frozen=True)
class Trial:
    """What tracing showed."""

    result: fl.Type
    draws_bits: bool
    has_long_integer: bool  # A constant that 32 bits cannot hold.


def infer(body: Body, parameter: fl.Type | None) -> tuple[fl.Type, bool]:
    """Returns the result type, and whether to trace `body` with 64-bit defaults.

    With 32-bit defaults JAX rounds constants even where they meet 64-bit values. So
    a function of 64-bit values gets 64-bit defaults if nothing else changes by it.
    """
    dtypes = {type_spec.dtype for type_spec in conversions.tensor_types(parameter)}
    wide = {d for d in dtypes if d.itemsize == (16 if d.kind == "c" else 8)}
    if (x64 := jax.enable_x64.value) or not wide:
        return _trials(body, parameter, x64).result, x64
    try:
        in_32_bits = _trials(body, parameter, x64=False)
    except (TypeError, OverflowError):  # As from `x + 2**40`.
        return _trials(body, parameter, x64=True).result, True
    try:
        trial = _trials(body, parameter, x64=True)
    except TypeError:
        return in_32_bits.result, False
    if trial.has_long_integer:
        return trial.result, True
    floats = {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)}
    helps = bool(floats & wide) or not floats  # Not for int64 labels beside float32.
    same = not in_32_bits.draws_bits and trial.result == in_32_bits.result
    return in_32_bits.result, helps and same


def _trials(body: Body, parameter: fl.Type | None, x64: bool) -> Trial:
    shapes = [type_spec.shape for type_spec in conversions.tensor_types(parameter)]
    if None in shapes:
        raise TypeError(f"A JAX function needs each tensor's rank, got {parameter}.")
    fixed = sorted({size for shape in shapes for size in shape if size})[:8]
    attempts = [*_TRIALS, *map(_all, [*_SPARE_SIZES, *fixed])]
    varies = any(None in shape for shape in shapes)
    trials: list[Trial] = []
    failures = []
    for number, sizes in enumerate(attempts if varies else attempts[:2]):
        if number >= len(_TRIALS) and len(trials) >= 2:
            break
        try:
            try:
                trials.append(_trial(body, parameter, x64, sizes, None))
                if not _may_vary(parameter, trials[-1].result):
                    break
            except errors.NotCompilableError:  # The result may depend on the length.
                trials.append(_trial(body, parameter, x64, sizes, len(trials) + 1))
        except Exception as error:
            failures.append(error)
    if varies and len(trials) < 2 and failures:
        trials += _at_needed_sizes(body, parameter, x64, failures[0])
    if not trials:
        if varies:
            failures[0].add_note(
                "The function was traced with 2 for each unknown size, to find its "
                "result's type, and failed with other sizes too. Declare the sizes "
                "that it needs."
            )
        raise failures[0]
    result = conversions.join(trials[0].result, trials[min(1, len(trials) - 1)].result)
    for trial in trials[2:]:
        with contextlib.suppress(TypeError):  # As where a size of 1 is squeezed away.
            result = conversions.join(result, trial.result)
    return dataclasses.replace(trials[0], result=result)


def _at_needed_sizes(
    body: Body, parameter: fl.Type | None, x64: bool, failure: Exception
) -> list[Trial]:
    """Traces at the first size that the failure suggests and the code accepts."""

    def attempt(sizes: Sizes) -> list[Trial]:
        for length in None, 2:
            try:
                return [_trial(body, parameter, x64, sizes, length)]
            except errors.NotCompilableError:
                continue
            except Exception:
                break
        return []

    def near(size: int) -> list[Trial]:
        """The others show which of the result's sizes vary."""
        rows = attempt(lambda tensor, axis: 13 if axis else size)
        if not (found := attempt(_all(size)) + rows):
            return []
        return found + attempt(_all(size + 1)) + attempt(_all(2 * size))

    return next(filter(None, map(near, needed_sizes.suggested_by(failure))), [])


def _may_vary(parameter: fl.Type | None, result: fl.Type) -> bool:
    """The sizes of a sequence's elements can only reach a result that is a sequence."""
    if not any(isinstance(t, fl.SequenceType) for t in structures.flat_types(result)):
        parts = structures.flat_types(parameter)
        return any(None in t.shape for t in parts if isinstance(t, fl.TensorType))
    return any(None in t.shape for t in conversions.tensor_types(parameter))


def _trial(
    body: Body, parameter: fl.Type | None, x64: bool, sizes: Sizes, length: int | None
) -> Trial:
    """Traces `body`; its sequences are lists of `length`, or else on the device."""
    orders = {frozenset(names): names for names in conversions.field_names(parameter)}
    results = []

    def order(keys: Collection[str]) -> list[str]:
        return orders.get(frozenset(keys)) or sorted(keys)

    def run(zero: jax.Array) -> None:
        values = [
            _sample(type_spec, zero, functools.partial(sizes, number), length)
            for number, type_spec in enumerate(structures.flat_types(parameter))
        ]
        with environment.user_code(x64):
            results.append(conversions.local_type(body(values), order))

    with jax.enable_x64(True), jax.disable_jit(False), closures.recording() as called:
        traced, consts = jaxprs.trace(run, np.int32(0))
    closures.share_with_callbacks(called, traced.jaxpr)
    eqns = list(jaxprs.walk(traced.jaxpr))
    literals = [v.val for eqn in eqns for v in eqn.invars if hasattr(v, "val")]
    draws_bits = any(eqn.primitive.name == "random_bits" for eqn in eqns)
    return Trial(results[0], draws_bits, any(map(_is_long, [*consts, *literals])))


def add_to(hasher: Hasher, local_comp: LocalComputation) -> None:
    """Hashes a trace of a local computation, at the first sizes that it accepts."""
    types = structures.flat_types(local_comp.signature.parameter)

    def arrays(value: PyTree, zero: jax.Array) -> PyTree:
        if isinstance(value, sequences.Indexed):
            return value.length, value.element(zero)
        if isinstance(value, sequences.Listed):
            return [[arrays(x, zero) for x in element] for element in value.elements]
        return hasher.constant(value) if structures.is_text(value) else value

    def run(size: int, length: int | None, zero: jax.Array) -> PyTree:
        values = [_sample(t, zero, lambda _: size, length) for t in types]
        return [arrays(x, zero) for x in local_comp.function(values)]

    def sizes() -> Iterator[int]:
        yield from (257, 2, *_SPARE_SIZES)
        yield from needed_sizes.suggested_by(failures[0])

    failures: list[Exception] = []
    for size in sizes():
        for length in None, 2:
            try:
                with jax.enable_x64(True), jax.disable_jit(False):
                    fn = functools.partial(run, size, length)
                    traced, consts = jaxprs.trace(fn, np.int32(0))
            except Exception as error:
                failures.append(error)
            else:
                return hasher.jaxpr(traced.jaxpr, consts)
    raise failures[0]


def _is_long(constant: object) -> bool:
    if isinstance(constant, jax.core.Tracer):
        return False
    array = constant if isinstance(constant, jax.Array) else np.asarray(constant)
    if array.dtype not in (np.int64, np.uint64):
        return False
    array = np.asarray(array)
    return bool((array != array.astype(f"{array.dtype.kind}4")).any())


def _sample(
    type_spec: fl.Type, zero: jax.Array, sizes: Callable[[int], int], length: int | None
) -> FlatValue:
    """Returns a traced flat value of a type, with `sizes` for its unknown ones."""
    if isinstance(type_spec, fl.SequenceType):
        parts = structures.flat_types(type_spec.element)
        element = tuple(_sample(part, zero, sizes, length) for part in parts)
        if length is None and all(isinstance(x, jax.Array) for x in element):
            return sequences.Indexed(zero, 2, lambda _: element)
        return sequences.Listed([element] * (length or 1))
    shape = [sizes(i) if n is None else n for i, n in enumerate(type_spec.shape)]
    if type_spec.dtype.kind == "U":
        return np.full(shape, b"", object)
    return jnp.broadcast_to(zero.astype(type_spec.dtype), shape)
