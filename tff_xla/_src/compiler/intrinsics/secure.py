"""The secure sums. They are computed in the clear, with the protocols' range checks."""

from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import effects
from tff_xla._src.compiler import builder as building
from tff_xla._src.compiler.builder import Builder, Value
from tff_xla._src.compiler.intrinsics import aggregation, digits
from tff_xla._src.compiler.intrinsics.registry import intrinsic

_MAX_BITWIDTH = 62


def _each(
    builder: Builder,
    name: str,
    function: Callable[[Any, Any], Any],
    value: Value,
    bounds: Value,
    types: list[fl.TensorType] | None = None,
) -> Value:
    """Applies `function` to each tensor and its bound; one bound may serve several."""
    members = building.flat(value)

    def apply(var: Value, bound: Value, type_spec: fl.TensorType) -> Value:
        common = np.result_type(var.type.dtype, bound.type.dtype, np.int32)
        common = common if common.kind == "i" else np.dtype(np.int64)

        def converted(*operands: Any) -> list[Any]:
            result = function(*(jnp.asarray(x, common) for x in operands))
            return [result.astype(type_spec.dtype)]

        return builder.apply(name, converted, (var, bound), type_spec)

    each_bound = building.flat(jax.tree.broadcast(bounds, value))
    types = types or [var.type for var in members]
    return building.like(value, list(map(apply, members, each_bound, types)))


@intrinsic("federated_secure_sum")
def _secure_sum(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    def checked(x: Any, largest: Any) -> Any:
        effects.check(
            x <= largest,
            "`federated_secure_sum` got a value above `max_input`. Clip the value, "
            "or raise the bound.",
        )
        return x

    value = _each(builder, "federated_secure_sum", checked, *argument)
    return aggregation.reduce("sum", builder, None, value)


@intrinsic("federated_secure_sum_bitwidth")
def _secure_sum_bitwidth(
    builder: Builder, type_spec: fl.Type, argument: Value
) -> Value:
    def checked(x: Any, bits: Any) -> Any:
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
    return aggregation.reduce("sum", builder, None, value)


@intrinsic("federated_secure_modular_sum")
def _secure_modular_sum(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
    def remainder(x: Any, modulus: Any) -> Any:
        effects.check(modulus > 0, f"`{name}` needs a positive modulus.")
        return x % modulus

    name = "federated_secure_modular_sum"
    value, modulus = argument
    types = [var.type for var in building.flat(value)]
    # A sum that wraps around has another remainder, so it needs more room.
    split: Callable[..., Any]
    join: Callable[..., Any]
    if all(np.can_cast(var.type.dtype, np.int32) for var in building.flat(argument)):
        roomy = list(map(digits.type_of, types))
        split, join = digits.split, digits.remainder
    else:
        roomy = [fl.TensorType(np.int64, type_spec.shape) for type_spec in types]
        split, join = jnp.asarray, remainder
    terms = _each(
        builder, name, lambda x, m: split(remainder(x, m)), value, modulus, roomy
    )
    total = aggregation.reduce("sum", builder, None, terms)
    return _each(builder, name, join, total, modulus, types)
