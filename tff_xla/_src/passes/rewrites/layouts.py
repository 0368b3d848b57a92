"""Keeps XLA from undoing a rewrite."""

import jax
from jax import lax


def laid_out(x: jax.Array) -> jax.Array:
    """Makes XLA store `x` once, in row-major order, not fuse it into its uses."""
    return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape)
