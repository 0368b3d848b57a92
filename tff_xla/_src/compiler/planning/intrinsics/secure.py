"""The secure sums. They are computed in the clear, with the protocols' range checks."""

from collections.abc import Callable

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning.builder import Builder, Value, flat, like
from tff_xla._src.compiler.planning.intrinsics import digits
from tff_xla._src.compiler.planning.intrinsics.registry import intrinsic
from tff_xla._src.passes import effects

_MAX_BITWIDTH = 62


def _each(
    builder: Builder,
    name: str,
    function: Callable[..., Array],
    value: Value,
    bounds: Value,
    types: list[fl.TensorType] | None = None,
) -> Value:
    """Applies `function` to each tensor and its bound; one bound may serve several."""
    members = flat(value)

    def apply(var: Value, bound: Value, type_spec: fl.TensorType) -> Value:
        common = np.result_type(var.type.dtype, bound.type.dtype, np.int32)
        common = common if common.kind == "i" else np.dtype(np.int64)

        def converted(*operands: Array) -> list[Array]:
            result = function(*(jnp.asarray(x, common) for x in operands))
            return [result.astype(type_spec.dtype)]

        return builder.apply(name, converted, (var, bound), type_spec)

    each_bound = flat(jax.tree.broadcast(bounds, value))
    types = types or [var.type for var in members]
    return like(value, list(map(apply, members, each_bound, types)))


@intrinsic("federated_secure_sum")
def _secure_sum(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    def checked(x: Array, largest: Array) -> Array:
        effects.check(
            x <= largest,
            "`federated_secure_sum` got a value above `max_input`. Clip the value, "
            "or raise the bound.",
        )
        return x

    value = _each(builder, "federated_secure_sum", checked, *argument)
    return builder.reduce("sum", value)


@intrinsic("federated_secure_sum_bitwidth")
def _bitwidth_sum(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    def checked(x: Array, bits: Array) -> Array:
        effects.check(
            bits <= _MAX_BITWIDTH,
            f"`federated_secure_sum_bitwidth` takes at most {_MAX_BITWIDTH} bits.",
        )
        effects.check(
            (x < 0) | ((bits >= 0) & (jnp.right_shift(x, bits) == 0)),
            "`federated_secure_sum_bitwidth` got a value above 2**bitwidth - 1. Clip "
            "the value, or raise the bitwidth.",
        )
        return x

    value = _each(builder, "federated_secure_sum_bitwidth", checked, *argument)
    return builder.reduce("sum", value)


@intrinsic("federated_secure_modular_sum")
def _secure_modular_sum(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    def remainder(x: Array, modulus: Array) -> Array:
        effects.check(modulus > 0, f"`{name}` needs a positive modulus.")
        return x % modulus

    name = "federated_secure_modular_sum"
    value, modulus = argument
    types = [var.type for var in flat(value)]
    # A sum that wraps around has another remainder, so it needs more room.
    split: Callable[..., Array]
    join: Callable[..., Array]
    if all(np.can_cast(var.type.dtype, np.int32) for var in flat(argument)):
        wide = list(map(digits.type_of, types))
        split, join = digits.split, digits.remainder
    else:
        wide = [fl.TensorType(np.int64, t.shape) for t in types]
        split, join = jnp.asarray, remainder
    terms = _each(builder, name, lambda *x: split(remainder(*x)), value, modulus, wide)
    return _each(builder, name, join, builder.reduce("sum", terms), modulus, types)
