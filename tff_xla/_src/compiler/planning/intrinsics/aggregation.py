"""Intrinsics that combine the clients' values."""

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning import stack_intrinsic
from tff_xla._src.compiler.planning.builder import Builder, Value, flat, like, types_of
from tff_xla._src.compiler.planning.intrinsics import digits
from tff_xla._src.compiler.planning.intrinsics.joining import Joining
from tff_xla._src.compiler.planning.intrinsics.registry import Rule, intrinsic
from tff_xla._src.compiler.planning.plan import Aggregate, ReduceKind, Var
from tff_xla._src.values import structures


def _reduce(kind: ReduceKind) -> Rule:
    return lambda builder, type_spec, value: builder.reduce(kind, value)


intrinsic("federated_min")(_reduce("min"))
intrinsic("federated_max")(_reduce("max"))
intrinsic(stack_intrinsic.URI)(_reduce("stack"))


@intrinsic("federated_sum")
def _sum(builder: Builder, type_spec: fl.Type, value: Value) -> Value:
    joining = Joining(builder, "federated_sum", value)
    return joining.split(builder.reduce("sum", joining.joined()))


@intrinsic("federated_mean")
def _mean(builder: Builder, type_spec: fl.Type, value: Value) -> Value:
    one = builder.constant(np.ones((), np.int32), fl.TensorType(np.int32))
    joining = Joining(builder, "federated_mean", value)
    value = joining.joined()
    return joining.split(_divide_sums(builder, value, flat(value), one))


@intrinsic("federated_weighted_mean")
def _weighted_mean(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    joining = Joining(builder, "federated_mean", argument[0])
    value, weight = argument = joining.joined(), argument[1]
    # Neither the products nor the total of the weights may overflow a small dtype.
    types = [_at_least_32_bits(var.type) for var in flat(value)]
    dtype = weight.type.dtype
    in_digits = dtype.kind in "iu" and dtype.itemsize <= 4
    total = _at_least_32_bits(fl.TensorType(dtype))

    def weigh(*values: Array) -> list[Array]:
        *xs, w = map(jnp.asarray, values)
        pairs = zip(xs, types, strict=True)
        products = [x.astype(t.dtype) * w.astype(t.dtype) for x, t in pairs]
        return [*products, digits.split(w) if in_digits else w.astype(total.dtype)]

    result = fl.StructType([*types, digits.type_of(total) if in_digits else total])
    *products, weight = builder.apply("federated_mean", weigh, argument, result)
    return joining.split(_divide_sums(builder, value, tuple(products), weight))


def _at_least_32_bits(type_spec: fl.TensorType) -> fl.TensorType:
    dtype = np.dtype(np.float32) if type_spec.dtype.itemsize < 4 else type_spec.dtype
    return fl.TensorType(dtype, type_spec.shape)


def _divide_sums(builder: Builder, value: Value, terms: Value, weight: Value) -> Value:
    """Returns the sum of `terms` over that of `weight`, in the types of `value`."""
    result = types_of(flat(value))
    if any(var.type.dtype.itemsize < 4 for var in terms):
        wide = list(map(_at_least_32_bits, result))

        def widen(*xs: Array) -> list[Array]:
            return [jnp.asarray(x, t.dtype) for x, t in zip(xs, wide, strict=True)]

        terms = builder.apply("federated_mean", widen, terms, fl.StructType(wide))

    def divide(total: Array, *sums: Array) -> list[Array]:
        convert = digits.to_float if weight.type.shape else jnp.asarray
        return [
            jnp.divide(x, convert(total, x.dtype)).astype(type_spec.dtype)
            for x, type_spec in zip(sums, result, strict=True)
        ]

    sums = builder.reduce("sum", (weight, terms))
    return like(value, builder.apply("federated_mean", divide, sums, result))


@intrinsic("federated_aggregate")
def _aggregate(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    value, zero, accumulate, merge, report = argument
    accumulate_type, merge_type = type_spec.parameter[2], type_spec.parameter[3]
    accumulate, in_accumulate = builder.local(accumulate, accumulate_type.parameter)
    merge, in_merge = builder.local(merge, merge_type.parameter)
    outputs = tuple(Var(t, False) for t in structures.flat_types(merge_type.result))
    inputs = flat(value), flat(zero), in_accumulate, in_merge
    builder.steps.append(Aggregate(accumulate, merge, *inputs, outputs))
    return report(like(zero, outputs))
