"""Reads at indices that are data. One that is out of range is an error."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import (
    Result,
)
from tff_xla._src.frontends.torch.ops.registry import rule
from tff_xla._src.passes import effects

Indices = Sequence[jax.Array | None]


def checked(index: jax.Array, size: Any, op: str, *, wraps: bool = False) -> jax.Array:
    """Returns `index` as int32, since JAX differentiates with 64 bits switched off.

    If it `wraps`, a negative one counts from the end.
    """
    ok = (index >= (-size if wraps else 0)) & (index < size)
    effects.check(ok, f"An index is out of range in PyTorch's `{op}`.")
    return index.astype(jnp.int32)


def is_mask(index: jax.Array | None) -> bool:
    return index is not None and index.dtype in (bool, jnp.uint8)


def subscript_of(x: jax.Array, indices: Indices, op: str) -> tuple[Any, ...]:
    if any(map(is_mask, indices)):
        raise NotImplementedError(
            f"In PyTorch's `{op}`, the number of elements that a Boolean mask picks "
            "depends on the data. Use `torch.where(mask, new, old)`."
        )
    return tuple(
        slice(None) if index is None else checked(index, size, op, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@rule("index.Tensor")
def _index(x: jax.Array, indices: Indices) -> jax.Array:
    return x[subscript_of(x, indices, "index")]


@rule("index_select")
def _index_select(x: jax.Array, dim: int, index: jax.Array) -> jax.Array:
    array = jnp.atleast_1d(x)
    index = checked(index.ravel(), array.shape[dim], "index_select")
    taken = jnp.take(array, index, dim, mode="clip")
    return taken if x.ndim else taken[0]


@rule("take")
def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.ravel()[checked(index, x.size, "take", wraps=True)]


@rule("gather")
def _gather(
    x: jax.Array,
    dim: int,
    index: jax.Array,
    *,
    sparse_grad: bool = False,
    result: Result,
) -> jax.Array:
    del sparse_grad  # How PyTorch would store the gradient.
    if not index.size:
        return jnp.zeros(result.shape, x.dtype)
    x, index = jnp.atleast_1d(x, index)
    limits = list(index.shape)
    limits[dim] = x.shape[dim]
    index = checked(index, x.shape[dim], "gather")
    x = lax.slice(x, [0] * x.ndim, limits)
    return jnp.take_along_axis(x, index, dim, mode="clip").reshape(result.shape)


@rule("one_hot")
def _one_hot(x: jax.Array, _: int, *, result: Result) -> jax.Array:
    classes = result.shape[-1]
    return checked(x, classes, "one_hot")[..., None] == jnp.arange(classes)


_MEAN, _MAX = 1, 2  # The modes of a bag. A sum is 0.


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    table: jax.Array,
    ids: jax.Array,
    offsets: jax.Array,
    scale_grad_by_freq: bool,
    mode: int,
    _sparse: bool,
    weights: jax.Array | None,
    _include_last_offset: bool,
    padding_idx: int,
    *,
    result: Sequence[Result],
) -> list[Tensor | None]:
    if scale_grad_by_freq:
        raise NotImplementedError("`scale_grad_by_freq` is not supported.")
    count, places = result[0].shape[0], jnp.arange(ids.shape[0])
    starts = jnp.zeros(ids.shape, jnp.int32).at[offsets].add(1, mode="drop")
    bags = jnp.where(ids == padding_idx, count, lax.cumsum(starts) - 1)
    rows = table[checked(ids, table.shape[0], "embedding_bag")]
    if weights is not None:
        rows *= weights[:, None]
    if mode == _MAX:  # The first of the largest gets the gradient.
        top = jax.ops.segment_max(lax.stop_gradient(rows), bags, count)
        ranks = jnp.where(rows == top[bags], places[:, None], ids.shape[0])
        first = jax.ops.segment_min(ranks, bags, count)
        rows = jnp.where(first[bags] == places[:, None], rows, 0)
    total = jax.ops.segment_sum(rows, bags, count)
    if mode == _MEAN:
        sizes = jax.ops.segment_sum(jnp.ones_like(ids), bags, count)
        total /= jnp.maximum(sizes, 1)[:, None].astype(total.dtype)
    return [total, None, None, None]
