"""Intrinsics that combine the clients' values."""

import functools
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures
from tff_xla._src.compiler import builder as building
from tff_xla._src.compiler import plan, stack_intrinsic
from tff_xla._src.compiler.builder import Builder, Value
from tff_xla._src.compiler.intrinsics import digits
from tff_xla._src.compiler.intrinsics.registry import intrinsic


def reduce(
    kind: Any, builder: Builder, type_spec: fl.Type | None, value: Value
) -> Value:
    """Adds the sum, the minimum, the maximum or the stack of `value`."""
    members = building.flat(value)
    outputs = tuple(
        plan.Var(
            stack_intrinsic.stacked_type(v.type) if kind == "stack" else v.type, False
        )
        for v in members
    )
    builder.steps.append(plan.Reduce(kind, members, outputs))
    return building.like(value, outputs)


intrinsic("federated_sum")(functools.partial(reduce, "sum"))
intrinsic("federated_min")(functools.partial(reduce, "min"))
intrinsic("federated_max")(functools.partial(reduce, "max"))
intrinsic(stack_intrinsic.URI)(functools.partial(reduce, "stack"))


@intrinsic("federated_mean")
def _mean(builder: Builder, type_spec: fl.Type, value: Value) -> Value:
    one = builder.constant(np.ones((), np.int32), fl.TensorType(np.int32))
    return _divide_sums(builder, value, building.flat(value), one)


@intrinsic("federated_weighted_mean")
def _weighted_mean(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    value, weight = argument
    members = building.flat(value)
    # Neither the products nor the total of the weights may overflow a narrow type.
    types = [
        fl.TensorType(_at_least_single(v.type.dtype), v.type.shape) for v in members
    ]
    dtype = weight.type.dtype
    in_digits = dtype.kind in "iu" and dtype.itemsize <= 4
    total = fl.TensorType(_at_least_single(dtype))

    def weigh(*values: Any) -> list[Any]:
        *xs, w = map(jnp.asarray, values)
        pairs = zip(xs, types, strict=True)
        products = [x.astype(t.dtype) * w.astype(t.dtype) for x, t in pairs]
        return [*products, digits.split(w) if in_digits else w.astype(total.dtype)]

    result = fl.StructType([*types, digits.type_of(total) if in_digits else total])
    *products, weight = builder.apply("federated_mean", weigh, argument, result)
    return _divide_sums(builder, value, tuple(products), weight)


def _at_least_single(dtype: Any) -> np.dtype:
    return np.dtype(np.float32 if np.dtype(dtype).itemsize < 4 else dtype)


def _divide_sums(builder: Builder, value: Value, terms: Value, weight: Value) -> Value:
    result = building.types_of(building.flat(value))
    if any(var.type.dtype.itemsize < 4 for var in terms):
        wide = [fl.TensorType(_at_least_single(t.dtype), t.shape) for t in result]

        def widen(*xs: Any) -> list[Any]:
            return [jnp.asarray(x, t.dtype) for x, t in zip(xs, wide, strict=True)]

        terms = builder.apply("federated_mean", widen, terms, fl.StructType(wide))

    def divide(total: Any, *sums: Any) -> list[Any]:
        convert = digits.to_float if weight.type.shape else jnp.asarray
        return [
            jnp.divide(x, convert(total, x.dtype)).astype(type_spec.dtype)
            for x, type_spec in zip(sums, result, strict=True)
        ]

    sums = reduce("sum", builder, None, (weight, terms))
    return building.like(value, builder.apply("federated_mean", divide, sums, result))


@intrinsic("federated_aggregate")
def _aggregate(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    value, zero, accumulate, merge, report = argument
    accumulate_type, merge_type = type_spec.parameter[2], type_spec.parameter[3]
    accumulate, accumulate_captured = builder.local(
        accumulate, accumulate_type.parameter
    )
    merge, merge_captured = builder.local(merge, merge_type.parameter)
    state = structures.flat_types(merge_type.result)
    outputs = tuple(plan.Var(flat_value, False) for flat_value in state)
    builder.steps.append(
        plan.Aggregate(
            accumulate,
            merge,
            building.flat(value),
            building.flat(zero),
            accumulate_captured,
            merge_captured,
            outputs,
        )
    )
    return report(building.like(zero, outputs))
