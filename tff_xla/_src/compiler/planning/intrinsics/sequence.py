"""Intrinsics that make or consume sequences."""

import dataclasses
from collections.abc import Sequence

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base import dtypes, errors
from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning.builder import Builder, Code, Value, flat, types_of
from tff_xla._src.compiler.planning.intrinsics import arithmetic
from tff_xla._src.compiler.planning.intrinsics.registry import intrinsic
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue

Flat = Sequence[FlatValue]


def _call_around(
    builder: Builder, inner: LocalComputation, code: Code, value: Value, result: fl.Type
) -> Value:
    """Adds a call of `code`, which calls `inner`, and takes its name."""
    signature = fl.FunctionType(types_of(flat(value)), result)
    outer = dataclasses.replace(inner, signature=signature, function=lambda a: code(*a))
    return builder.call(outer, value)


def _carried(sequence: sequences.Sequence, values: Flat) -> Flat:
    """Returns what a loop over `sequence` carries; on a device, never strings."""
    if isinstance(sequence, sequences.Indexed) and any(map(structures.is_text, values)):
        raise errors.NotCompilableError("it loops over a sequence with strings")
    return tuple(values)


@intrinsic("sequence_map")
def _map(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    fn, sequence = argument
    inner, captured = builder.local(fn, type_spec.parameter[1].element)

    def code(xs: sequences.Sequence, *rest: FlatValue) -> Flat:
        return [xs.map(lambda x: _carried(xs, inner.function([*x, *rest])))]

    return _call_around(builder, inner, code, (sequence, captured), type_spec.result)


@intrinsic("sequence_reduce")
def _reduce(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    sequence, zero, op = argument
    inner, captured = builder.local(op, type_spec.parameter[2].parameter)
    count, inputs = len(flat(zero)), (sequence, zero, captured)

    def code(xs: sequences.Sequence, *rest: FlatValue) -> Flat:
        def step(state: Flat, element: Flat) -> Flat:
            return _carried(xs, inner.function([*state, *element, *rest[count:]]))

        return xs.reduce(_carried(xs, rest[:count]), step)

    return _call_around(builder, inner, code, inputs, type_spec.result)


@intrinsic("sequence_sum")
def _sum(builder: Builder, type_spec: fl.Type, sequence: Value) -> Value:
    def code(xs: sequences.Sequence) -> Flat:
        types = structures.flat_types(type_spec.result)
        zeros = [
            arithmetic.zeros(t).astype(dtypes.accumulation_dtype(t.dtype))
            for t in types
        ]

        def add(sums: list[tuple[Array, Array]], element: Sequence[Array]) -> object:
            pairs = zip(sums, element, strict=True)
            return [sequences.two_sum(total, lost + x) for (total, lost), x in pairs]

        sums = xs.reduce([(zero, zero) for zero in zeros], add)
        return [x.astype(t.dtype) for (x, _), t in zip(sums, types, strict=True)]

    return builder.apply("sequence_sum", code, sequence, type_spec.result)


@intrinsic("federated_select", "federated_secure_select")
def _select(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    keys, _, table, fn = argument  # As in TFF, `max_key` is not enforced.
    inner, captured = builder.local(lambda k: fn((table, k)), fl.TensorType(np.int32))

    def code(keys: Array, *rest: FlatValue) -> Flat:
        if not isinstance(keys, jax.core.Tracer):
            return [sequences.Listed(tuple(inner.function([k, *rest])) for k in keys)]
        count = keys.shape[0]
        if not jax.export.is_symbolic_dim(count) and count == 0:
            return [sequences.Listed([])]
        xs = sequences.Indexed(count, count, lambda i: keys[i])
        return [xs.map(lambda key: _carried(xs, inner.function([key, *rest])))]

    def select(value: Value) -> Value:
        return _call_around(builder, inner, code, value, type_spec.result.member)

    return builder.at_clients(select, (keys, captured))
