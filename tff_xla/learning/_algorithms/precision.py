"""Keeps 32 bits at the server for weights in bfloat16 or float16.

A step of less than half the distance between two such floats would be lost. So the
state holds the rounded weights, and beside them the remainder.
"""

import jax
import jax.numpy as jnp

from tff_xla.learning._federated import PyTree


def _is_narrow(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def rounded(wide: jax.Array, like: jax.Array) -> jax.Array:
    """Returns a weight in the dtype of `like`."""
    if not _is_narrow(like):
        return wide
    # XLA would leave out a cast that is followed by the cast back.
    return jax.lax.optimization_barrier(wide.astype(like.dtype))


def widened(params: PyTree, rests: PyTree = None) -> PyTree:
    """Returns the weights in at least 32 bits, with what rounding took from them."""

    def wide(x: jax.Array, rest: jax.Array | None = None) -> jax.Array:
        if not _is_narrow(x):
            return x
        plain = x.astype(jnp.float32)
        if rest is None:
            return plain
        # A weight that the user has replaced has nothing to do with the remainder.
        return jnp.where(rounded(plain + rest, x) == x, plain + rest, plain)

    return jax.tree.map(wide, params, *[rests] * (rests is not None))


def remainder(wide: PyTree, narrow: PyTree) -> PyTree:
    """Returns what rounding took from the weights, or `None` if none is narrow."""
    rest = jax.tree.map(lambda w, x: w - x if _is_narrow(x) else None, wide, narrow)
    return rest if jax.tree.leaves(rest) else None
