"""Intrinsics that make or consume sequences."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import errors, sequences, structures
from tff_xla._src.compiler import builder as building
from tff_xla._src.compiler.builder import Builder, Value
from tff_xla._src.compiler.intrinsics import arithmetic
from tff_xla._src.compiler.intrinsics.registry import intrinsic
from tff_xla._src.local_computation import LocalComputation


def _call_around(
    builder: Builder,
    inner: LocalComputation,
    function: Callable[..., Sequence[Any]],
    argument: Value,
    result: fl.Type,
) -> Value:
    """Adds a call of `function(*atoms)`, which calls `inner`."""
    signature = fl.FunctionType(building.types_of(building.flat(argument)), result)
    local_comp = dataclasses.replace(
        inner, signature=signature, function=lambda a: function(*a)
    )
    return builder.call(local_comp, argument)


def _numbers(values: Sequence[Any]) -> tuple[Any, ...]:
    """Refuses strings in a loop on the device."""
    if any(map(structures.is_text, values)):
        raise errors.NotCompilableError("it loops over a sequence with strings")
    return tuple(values)


@intrinsic("sequence_map")
def _map(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    fn, sequence = argument
    local_comp, captured = builder.local(fn, type_spec.parameter[1].element)

    def function(sequence: sequences.Sequence, *rest: Any) -> list[Any]:
        guard = _numbers if isinstance(sequence, sequences.Indexed) else tuple
        return [
            sequence.map(lambda element: guard(local_comp.function([*element, *rest])))
        ]

    return _call_around(
        builder, local_comp, function, (sequence, captured), type_spec.result
    )


@intrinsic("sequence_reduce")
def _reduce(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    sequence, zero, op = argument
    local_comp, captured = builder.local(op, type_spec.parameter[2].parameter)
    count = len(building.flat(zero))

    def function(sequence: sequences.Sequence, *rest: Any) -> Sequence[Any]:
        guard = _numbers if isinstance(sequence, sequences.Indexed) else tuple

        def step(state: Any, element: Any) -> Any:
            return guard(local_comp.function([*state, *element, *rest[count:]]))

        return sequence.reduce(guard(rest[:count]), step)

    return _call_around(
        builder, local_comp, function, (sequence, zero, captured), type_spec.result
    )


@intrinsic("sequence_sum")
def _sum(builder: Builder, type_spec: fl.Type, sequence: Value) -> Value:
    def function(sequence: sequences.Sequence) -> Sequence[Any]:
        zero = tuple(map(arithmetic.zeros, structures.flat_types(type_spec.result)))
        return sequence.reduce(zero, lambda total, x: tuple(map(jnp.add, total, x)))

    return builder.apply("sequence_sum", function, sequence, type_spec.result)


@intrinsic("federated_select", "federated_secure_select")
def _select(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    keys, _, table, fn = argument  # As in TFF, `max_key` is not enforced.
    local_comp, captured = builder.local(
        lambda key: fn((table, key)), fl.TensorType(np.int32)
    )

    def function(keys: Any, *rest: Any) -> list[Any]:
        if not isinstance(keys, jax.core.Tracer):
            return [
                sequences.Listed(tuple(local_comp.function([k, *rest])) for k in keys)
            ]
        count = keys.shape[0]
        if not jax.export.is_symbolic_dim(count) and count == 0:
            return [sequences.Listed([])]
        indices = sequences.Indexed(count, count, lambda i: keys[i])
        return [indices.map(lambda key: _numbers(local_comp.function([key, *rest])))]

    def select(value: Value) -> Value:
        return _call_around(
            builder, local_comp, function, value, type_spec.result.member
        )

    return builder.at_clients(select, (keys, captured))
