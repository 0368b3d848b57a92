"""Reads and writes parts of a tensor whose places depend only on sizes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import Result, Scalar, along, reduced
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule


def _start(start: Scalar, size: Scalar) -> Scalar:
    if start is None:
        return 0
    if start < 0:
        return jax.core.max_dim(start + size, 0)
    return jax.core.min_dim(start, size)


def _span(count: Scalar, step: Scalar) -> Scalar:
    """Returns the length from the first to the last of elements `step` apart."""
    return count if step == 1 else jax.core.max_dim((count - 1) * step + 1, 0)


@layout_rule("slice.Tensor")
def _slice(
    x: Tensor, dim: int, start: Scalar, _: object, step: Scalar, *, result: Result
) -> Tensor:
    # `x[:]` stays `x`, so that metrics can still tell that `arange(n)[:]` picks rows.
    # Comparing the sizes themselves could ask a question that splits the trace.
    if step == 1 and str(result.shape[dim]) == str(x.shape[dim]):
        return x
    first = _start(start, x.shape[dim])
    end = first + _span(result.shape[dim], step)
    return along(x, dim, lambda y, axis: lax.slice_in_dim(y, first, end, step, axis))


@rule("slice_scatter")
def _slice_scatter(
    x: jax.Array, part: jax.Array, dim: int, start: Scalar, _: object, step: Scalar
) -> jax.Array:
    first, pads = _start(start, x.shape[dim]), [(0, 0, 0)] * x.ndim
    pads[dim] = first, x.shape[dim] - first - _span(part.shape[dim], step), step - 1
    written = lax.pad(jnp.ones(part.shape, bool), False, pads)
    return jnp.where(written, lax.pad(part.astype(x.dtype), x.dtype.type(0), pads), x)


@layout_rule("select.int")
def _select(x: Tensor, dim: int, index: Scalar) -> Tensor:
    index = index + x.shape[dim] if index < 0 else index
    return reduced(
        x, dim, False, lambda y, axes: lax.slice_in_dim(y, index, index + 1, 1, *axes)
    )


@layout_rule("split_with_sizes")
def _split(x: Tensor, sizes: Sequence[Scalar], dim: int) -> list[Tensor]:
    return along(x, dim, lambda y, axis: lax.split(y, sizes, axis))


def _diagonal_places(offset: int, count: Scalar) -> tuple[Any, ...]:
    steps = jnp.arange(count)
    return ..., steps + max(-offset, 0), steps + max(offset, 0)


@rule("diagonal")
def _diagonal(x: jax.Array, offset: int, *dims: int, result: Result) -> jax.Array:
    if not result.shape[-1]:
        return jnp.zeros(result.shape, x.dtype)
    return jnp.moveaxis(x, dims, (-2, -1))[_diagonal_places(offset, result.shape[-1])]


@rule("diagonal_scatter")
def _diagonal_scatter(
    x: jax.Array, part: jax.Array, offset: int, *dims: int
) -> jax.Array:
    places = jnp.moveaxis(x, dims, (-2, -1)).at[
        _diagonal_places(offset, part.shape[-1])
    ]
    written = places.set(part.astype(x.dtype), unique_indices=True)
    return jnp.moveaxis(written, (-2, -1), dims)


@rule("unfold")
def _unfold(
    x: jax.Array, dim: int, size: int, step: int, *, result: Result
) -> jax.Array:
    if not x.ndim:
        return jnp.broadcast_to(x, result.shape)
    dim %= x.ndim
    places = step * jnp.arange(result.shape[dim])[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim, mode="clip"), dim + 1, -1)
