"""Dropout, whose masks are JAX's draws and not PyTorch's."""

import jax
import jax.numpy as jnp

from tff_xla._src.frontends.torch.ops.registry import pointwise


@pointwise("native_dropout")
def dropout(
    x: jax.Array, rate: float, train: bool | None = True, *, key: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Also returns the mask."""
    if train is False or not rate:
        return x, jnp.ones(x.shape, bool)
    keep = jax.random.bernoulli(key, 1 - rate, x.shape)
    return jnp.where(keep, x / ((1 - rate) or 1), 0), keep
