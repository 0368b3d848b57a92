"""Sums of floats whose error does not grow with the number of their terms."""

import jax
import jax.numpy as jnp

from tff_xla._src.base.types import Array


def two_sum(a: Array, b: Array) -> tuple[jax.Array, jax.Array]:
    """Returns `a + b`, and what rounding took from that: Knuth's TwoSum."""
    total = jnp.add(a, b)
    if not jnp.issubdtype(total.dtype, jnp.inexact):
        return total, jnp.zeros_like(total)
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    # In exact arithmetic it is zero, so it has no derivative.
    return total, jax.lax.stop_gradient(jnp.where(jnp.isfinite(lost), lost, 0))
