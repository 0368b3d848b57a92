"""Ops that bound values from below or above.

`tf.math.bincount(x, minlength=n, maxlength=n)` has `min(n, max(n, max(x) + 1))` bins.
So that XLA can know this size, an integer remembers a constant that it is not below.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import tensors


@dataclasses.dataclass(frozen=True, eq=False)
class _AtLeast(tensors.Deferred):
    """A traced integer that is no less than `floor`."""

    floor: np.ndarray


def _constant_and_other(x: jax.Array, y: jax.Array) -> tuple[np.ndarray | None, Any]:
    """Returns the operand that is a constant integer, if any, and the other one."""
    a, b = tensors.origin(x), tensors.origin(y)
    if x.dtype.kind != "i" or x.ndim or y.ndim:
        return None, None
    if isinstance(a, np.ndarray):
        return a, b
    return (b, a) if isinstance(b, np.ndarray) else (None, None)


@op_registry.rule("Maximum")
def _maximum(node: graphs.Node, x: jax.Array, y: jax.Array) -> Any:
    floor, other = _constant_and_other(x, y)
    if floor is not None and isinstance(other, jax.core.Tracer):
        return _AtLeast(jnp.maximum(x, y), lambda: None, 1, floor)
    return jnp.maximum(x, y)


@op_registry.rule("Minimum")
def _minimum(node: graphs.Node, x: jax.Array, y: jax.Array) -> Any:
    ceiling, other = _constant_and_other(x, y)
    if isinstance(other, _AtLeast) and other.floor >= ceiling:
        return ceiling
    return jnp.minimum(x, y)


@op_registry.rule("ClipByValue")
def _clip(node: graphs.Node, x: jax.Array, low: jax.Array, high: jax.Array) -> Any:
    return jnp.maximum(jnp.minimum(x, high), low)
