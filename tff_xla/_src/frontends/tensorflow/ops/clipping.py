"""Ops that bound values from below or above.

`tf.math.bincount(x, minlength=n, maxlength=n)` has `min(n, max(n, max(x) + 1))` bins.
So that XLA can know this size, an integer remembers a constant that it is not below.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _AtLeast(tensors.Deferred):
    """A traced integer that is no less than `floor`."""

    floor: np.ndarray


def _constant_and_other(
    x: jax.Array, y: jax.Array
) -> tuple[np.ndarray | None, Tensor | None]:
    """Returns the operand that is a constant integer, if any, and the other one."""
    a, b = tensors.origin(x), tensors.origin(y)
    if x.dtype.kind != "i" or x.ndim or y.ndim:
        return None, None
    if isinstance(a, np.ndarray):
        return a, b
    return (b, a) if isinstance(b, np.ndarray) else (None, None)


@rule("Maximum")
def _maximum(node: Node, x: jax.Array, y: jax.Array) -> Tensor:
    floor, other = _constant_and_other(x, y)
    if floor is not None and isinstance(other, jax.core.Tracer):
        return _AtLeast(jnp.maximum(x, y), lambda: None, 1, floor)
    return jnp.maximum(x, y)


@rule("Minimum")
def _minimum(node: Node, x: jax.Array, y: jax.Array) -> Array:
    ceiling, other = _constant_and_other(x, y)
    if ceiling is not None and isinstance(other, _AtLeast) and other.floor >= ceiling:
        return ceiling
    return jnp.minimum(x, y)


@rule("ClipByValue")
def _clip(node: Node, x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.minimum(x, high), low)
