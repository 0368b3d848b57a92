"""Ops that compare the elements along the last axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.tensorflow.graph import Node, rule
from tff_xla._src.tensorflow.values import tensors


@rule(
    "TopK",
    "TopKV2",
    outputs=("values", "indices"),
    defaults={"index_type": np.dtype(np.int32)},
)
def _top_k(
    node: Node, x: jax.Array, k: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    count: Any = node["k"] if k is None else tensors.size(k, "k")
    # XLA ranks -0.0 below 0.0, where TensorFlow sees a tie.
    indices = lax.top_k(jnp.where(x == 0, 0, x), count)[1]
    values = jnp.take_along_axis(x, indices, -1, mode="clip")
    return values, indices.astype(node["index_type"])


@rule("InTopK", "InTopKV2")
def _in_top_k(
    node: Node, scores: jax.Array, targets: jax.Array, k: jax.Array | None = None
) -> jax.Array:
    chosen = targets[:, None] == lax.broadcasted_iota(targets.dtype, scores.shape, 1)
    own = jnp.where(chosen, scores, 0).sum(1, keepdims=True)
    fits = (scores > own).sum(1, dtype=np.int32) < (node["k"] if k is None else k)
    return fits & chosen.any(1) & jnp.isfinite(scores).all(1)


@rule("NthElement", defaults={"reverse": False})
def _nth_element(node: Node, x: jax.Array, n: jax.Array) -> jax.Array:
    rank = tensors.size(n, "the rank")
    if not 0 <= rank < x.shape[-1]:
        raise ValueError(f"There is no element {rank} among {x.shape[-1]}.")
    return jnp.sort(x)[..., x.shape[-1] - 1 - rank if node["reverse"] else rank]
