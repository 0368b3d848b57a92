"""The generic arithmetic intrinsics."""

from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures
from tff_xla._src.compiler import builder as building
from tff_xla._src.compiler.builder import Builder, Value
from tff_xla._src.compiler.intrinsics.registry import Rule, intrinsic


def zeros(type_spec: fl.TensorType) -> np.ndarray:
    """Returns the zero of a type; where a size is unknown, it is empty."""
    return np.zeros(structures.empty_shape(type_spec), type_spec.dtype)


@intrinsic("generic_zero")
def _zero(builder: Builder, type_spec: fl.Type, _: Value) -> Value:
    value = building.variables(type_spec)
    return jax.tree.map(lambda var: builder.constant(zeros(var.type), var.type), value)


def _binary(name: str, op: Callable[[Any, Any], Any]) -> Rule:
    def rule(builder: Builder, type_spec: fl.Type, argument: Value) -> Value:
        left, right = argument
        # One tensor on the right applies to all of the struct on the left.
        pairs = zip(
            building.flat(left),
            building.flat(jax.tree.broadcast(right, left)),
            structures.flat_types(type_spec.result),
            strict=True,
        )
        return building.like(left, [apply(builder, *each) for each in pairs])

    def apply(builder: Builder, x: Value, y: Value, result: fl.TensorType) -> Value:
        def function(*operands: Any) -> list[Any]:
            return [op(*(jnp.asarray(a, result.dtype) for a in operands))]

        return builder.apply(name, function, (x, y), result)

    return intrinsic(name)(rule)


def _divide(x: Any, y: Any) -> Any:
    return (x / y).astype(x.dtype)


_binary("generic_plus", jnp.add)
_binary("generic_multiply", jnp.multiply)
_binary("generic_divide", _divide)
