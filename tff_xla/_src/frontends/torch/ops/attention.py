"""Scaled dot-product attention."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import dtypes
from tff_xla._src.frontends.torch.ops.dropout import dropout
from tff_xla._src.frontends.torch.ops.registry import rule


@rule("scaled_dot_product_attention")
def _attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None,
    rate: float,
    is_causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: jax.Array,
) -> jax.Array:
    """A query whose keys are all masked gives zeros."""
    q, k, v = (x.astype(dtypes.accumulation_dtype(x.dtype)) for x in (q, k, v))
    if enable_gqa:
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    q *= lax.rsqrt(jnp.asarray(q.shape[-1], q.dtype)) if scale is None else scale
    scores, sees_none = q @ k.mT, None
    if is_causal:
        rows, columns = map(jnp.arange, scores.shape[-2:])
        scores = jnp.where(rows[:, None] >= columns, scores, -np.inf)
    if mask is not None:
        hidden = ~mask if mask.dtype == bool else mask == -np.inf
        sees_none = hidden.all(-1, keepdims=True)
        if mask.dtype == bool:
            scores = jnp.where(mask | sees_none, scores, -np.inf)
        else:
            scores += jnp.where(sees_none, 0, mask)
    mixed = dropout(jax.nn.softmax(scores), rate, key=key)[0] @ v
    return mixed if sees_none is None else jnp.where(sees_none, 0, mixed)
