"""Looks up rows of a table, in the form that `passes.rows` recognises."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.ops.registry import rule
from tff_xla._src.passes import effects


@rule("embedding")
def _embedding(
    table: jax.Array,
    ids: jax.Array,
    padding_idx: int,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> jax.Array:
    effects.check(
        (ids >= 0) & (ids < table.shape[0]),
        f"An index is out of range for an embedding of {table.shape[0]} rows.",
    )
    ids = ids.astype(jnp.int32)  # JAX differentiates with 64 bits switched off.
    rows = jnp.take(table, ids, 0, mode="clip")
    fixed = lax.stop_gradient(rows)
    if scale_grad_by_freq:
        counts = jnp.zeros(table.shape[0], table.dtype).at[ids].add(1)
        rows = fixed + (rows - fixed) / counts[ids][..., None]
    if padding_idx < 0:
        return rows
    return jnp.where((ids == padding_idx)[..., None], fixed, rows)
