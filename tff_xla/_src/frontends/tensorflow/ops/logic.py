"""Comparisons, and ops on booleans and bits."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.frontends.tensorflow.values.tensors import same_size
from tff_xla._src.values import structures


def _shift_count(y: jax.Array) -> jax.Array:
    return jnp.clip(y, 0, 8 * y.dtype.itemsize - 1)


_OPERATORS: dict[str, Callable[..., jax.Array]] = {
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
    "LogicalNot": operator.invert,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Invert": operator.invert,
    "LeftShift": lambda x, y: x << _shift_count(y),
    "RightShift": lambda x, y: x >> _shift_count(y),
    "PopulationCount": lambda x: lax.population_count(x).astype(np.uint8),
}


@rule(*_OPERATORS)
def _operator(node: Node, *operands: jax.Array) -> jax.Array:
    return _OPERATORS[node.op](*operands)


@rule("Equal", "NotEqual", defaults={"incompatible_shape_error": True})
def _equal(node: Node, x: Array, y: Array) -> Array | np.bool_:
    if not node["incompatible_shape_error"] and not all(
        1 in (a, b) or same_size(a, b) or same_size(a, 1) or same_size(b, 1)
        for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
    ):
        return np.bool_(node.op == "NotEqual")
    return x == y if node.op == "Equal" else x != y


@rule("ApproximateEqual", defaults={"tolerance": 1e-5})
def _approximately_equal(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(x - y) <= node["tolerance"]


@rule("Select", "SelectV2")
def _select(node: Node, condition: jax.Array, x: Array, y: Array) -> Array:
    shape = condition.shape
    if node.op == "Select":  # Its condition may choose whole rows.
        shape += (1,) * (x.ndim - condition.ndim)
    if structures.is_text(x):
        chosen = tensors.static(condition, "the choice between strings")
        return np.where(chosen.reshape(shape), x, y)
    return jnp.where(condition.reshape(shape), x, y)
