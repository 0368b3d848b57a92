"""Finds the result type of a user's function, by tracing it.

Ordinary code such as `len(x)` cannot be traced with symbolic sizes, and two unknown
sizes may or may not be equal. So it is traced at several concrete sizes, and a size of
the result is unknown if it differs between them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.jax import (
    closures,
    conversions,
    environment,
    needed_sizes,
    outlines,
    traces,
)
from tff_xla._src.frontends.jax.traces import Sizes
from tff_xla._src.passes import effects
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import FlatValue


def _all(size: int) -> Sizes:
    return lambda tensor, axis: size


_TRIALS: list[Sizes] = [
    *map(_all, (2, 13, 257, 1)),
    lambda tensor, axis: 96 + 5 * axis,
    lambda tensor, axis: 96 + 5 * tensor,
]
_SPARE_SIZES = (3, 8, 32, 784, 1024)  # For code that rejects those.

Body = Callable[[Sequence[FlatValue]], PyTree]


@dataclasses.dataclass(frozen=True)
class Trial:
    """What tracing showed."""

    result: fl.Type
    draws_bits: bool
    has_long_integer: bool  # A constant that 32 bits cannot hold.
    example: tuple[Sizes, int | None] | None  # The sizes and the length, if concrete,
    trace: traces.Trace | None  # or else the trace, if it can serve as the first.


def infer(body: Body, parameter: fl.Type | None) -> tuple[list[Trial], bool]:
    """Returns the trials that worked, and whether they had 64-bit defaults.

    With 32-bit defaults JAX rounds constants even where they meet 64-bit values. So
    a function of 64-bit values gets 64-bit defaults if nothing else changes by it.
    """
    dtypes = {type_spec.dtype for type_spec in conversions.tensor_types(parameter)}
    wide = {d for d in dtypes if d.itemsize == (16 if d.kind == "c" else 8)}
    if (x64 := jax.enable_x64.value) or not wide:
        return _trials(body, parameter, x64), x64
    try:
        in_32_bits = _trials(body, parameter, x64=False)
    except (TypeError, OverflowError):  # As from `x + 2**40`.
        return _trials(body, parameter, x64=True), True
    try:
        in_64_bits = _trials(body, parameter, x64=True)
    except TypeError:
        return in_32_bits, False
    floats = {dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)}
    helps = bool(floats & wide) or not floats  # Not for int64 labels beside float32.
    same = not in_32_bits[0].draws_bits and in_64_bits[0].result == in_32_bits[0].result
    if in_64_bits[0].has_long_integer or (helps and same):
        return in_64_bits, True
    return in_32_bits, False


def _trials(body: Body, parameter: fl.Type | None, x64: bool) -> list[Trial]:
    """Each has the result type of them all."""
    shapes = [type_spec.shape for type_spec in conversions.tensor_types(parameter)]
    if None in shapes:
        raise TypeError(f"A JAX function needs each tensor's rank, got {parameter}.")
    if not _may_vary(parameter, fl.StructType([])):
        with contextlib.suppress(Exception):
            trial = _trial(body, parameter, x64, None)
            if not any(
                isinstance(t, fl.SequenceType) for t in conversions.parts(trial.result)
            ):
                return [trial]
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
                trials.append(_trial(body, parameter, x64, (sizes, None)))
                if not _may_vary(parameter, trials[-1].result):
                    break
            except errors.NotCompilableError:  # The result may depend on the length.
                trials.append(_trial(body, parameter, x64, (sizes, len(trials) + 1)))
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
    return [dataclasses.replace(trial, result=result) for trial in trials]


def _at_needed_sizes(
    body: Body, parameter: fl.Type | None, x64: bool, failure: Exception
) -> list[Trial]:
    """Traces at the first size that the failure suggests and the code accepts."""

    def attempt(sizes: Sizes) -> list[Trial]:
        for length in None, 2:
            try:
                return [_trial(body, parameter, x64, (sizes, length))]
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
    body: Body,
    parameter: fl.Type | None,
    x64: bool,
    example: tuple[Sizes, int | None] | None,
) -> Trial:
    """Traces `body` on the `samples` of an example, or else for all sizes."""
    orders = {frozenset(names): names for names in conversions.field_names(parameter)}
    types, results = structures.flat_types(parameter), []

    def order(keys: Collection[str]) -> list[str]:
        return orders.get(frozenset(keys)) or sorted(keys)

    def function(values: Sequence[FlatValue]) -> list[FlatValue]:
        with environment.user_code(x64):
            value = body(values)
            results.append(conversions.local_type(value, order))
            return [] if example else conversions.flatten(value, results[0])

    with closures.recording() as called:
        if example is None:
            trace = traces.symbolic(types, function)
        else:
            trace = traces.on_samples(types, *example, function)
    closures.share_with_callbacks(called, trace.jaxpr)
    eqns = list(jaxprs.walk(trace.jaxpr))
    literals = [v.val for eqn in eqns for v in eqn.invars if hasattr(v, "val")]
    is_long = any(map(_is_long, [*trace.consts, *literals]))
    # Its callbacks may hold copies of the objects that are shared from now on.
    serves = example is None and not effects.calls_host(trace.jaxpr)
    draws_bits = any(map(_draws_bits, eqns))
    return Trial(results[0], draws_bits, is_long, example, trace if serves else None)


def _draws_bits(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is outlines.method_p:
        return eqn.params["method"] == "shuffle"
    return eqn.primitive.name == "random_bits"


def _is_long(constant: object) -> bool:
    if isinstance(constant, jax.core.Tracer):
        return False
    array = constant if isinstance(constant, jax.Array) else np.asarray(constant)
    if array.dtype not in (np.int64, np.uint64):
        return False
    array = np.asarray(array)
    return bool((array != array.astype(f"{array.dtype.kind}4")).any())
