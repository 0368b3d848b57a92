"""Ops that treat each element by itself."""

import operator
from typing import Any

import jax
from jax import lax

from tff_xla._src.frontends.torch.ops.registry import pointwise

pointwise("mul")(operator.mul)
pointwise("div.Tensor", "div.Scalar")(operator.truediv)
pointwise("relu")(jax.nn.relu)
pointwise("detach")(lax.stop_gradient)


@pointwise("add")
def _add(x: jax.Array, y: Any, alpha: Any = 1) -> jax.Array:
    return x + (y if alpha == 1 else alpha * y)


@pointwise("clone", "alias", "_to_copy", "lift_fresh_copy")
def _same(x: jax.Array, *, dtype: object = None) -> jax.Array:
    return x
