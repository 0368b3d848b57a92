"""Ops that reshape, repeat, reorder or join whole axes."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import Result, Scalar, along, axes_of
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule


@rule("view.default", "_unsafe_view", "squeeze", "unsqueeze")
def _view(x: jax.Array, *_: object, result: Result) -> jax.Array:
    return x.reshape(result.shape)


@layout_rule("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [dim % x.ndim for dim in dims]
    order = [axes.index(axis) for axis in layouts.order_of(x)]
    return layouts.tensor(layouts.array_of(x), order)


@layout_rule("expand")
def _expand(x: Tensor, _: object, *, implicit: bool = False, result: Result) -> Tensor:
    del implicit  # A note for PyTorch's tracer.
    order = layouts.order_of(x) if x.ndim == result.ndim else range(result.ndim)
    shape = [result.shape[axis] for axis in order]
    return layouts.tensor(jnp.broadcast_to(layouts.stored(x, order), shape), order)


@rule("repeat")
def _repeat(x: jax.Array, counts: Sequence[Scalar], *, result: Result) -> jax.Array:
    shape = (1,) * (result.ndim - x.ndim) + x.shape
    pairs = [size for pair in zip(counts, shape, strict=True) for size in pair]
    tiles = lax.broadcast_in_dim(x.reshape(shape), pairs, range(1, len(pairs), 2))
    return tiles.reshape(result.shape)


@layout_rule("flip")
def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for axis in axes_of(dims, x.ndim) if dims else ():
        x = along(x, axis, jnp.flip)
    return x


def _rolled(shift: Scalar, x: jax.Array, axis: int) -> jax.Array:
    return jnp.roll(x, shift, axis)


@layout_rule("roll")
def _roll(x: Tensor, shifts: Sequence[Scalar], dims: Sequence[int]) -> Tensor:
    if not dims:
        return jnp.roll(layouts.plain(x), shifts[0])
    for shift, dim in zip(shifts, dims, strict=True):
        x = along(x, dim, functools.partial(_rolled, shift))
    return x


@layout_rule("cat")
def _cat(parts: Sequence[Tensor], dim: int, *, result: Result) -> Tensor:
    # PyTorch skips an empty vector, whatever the others' shape.
    parts = [x for x in parts if x.ndim == result.ndim]
    order = layouts.order_of(
        next((x for x in parts if isinstance(x, layouts.Permuted)), parts[0])
    )
    arrays = [layouts.stored(x, order).astype(result.dtype) for x in parts]
    return layouts.tensor(
        lax.concatenate(arrays, order.index(dim % result.ndim)), order
    )


@rule("tril")
def _tril(x: jax.Array, diagonal: Scalar) -> jax.Array:
    return jnp.where(_offsets(x) <= diagonal, x, jnp.zeros_like(x))


@rule("triu")
def _triu(x: jax.Array, diagonal: Scalar) -> jax.Array:
    return jnp.where(_offsets(x) >= diagonal, x, jnp.zeros_like(x))


def _offsets(x: jax.Array) -> jax.Array:
    """Returns the number of the diagonal that each element of a matrix is on."""
    return jnp.arange(x.shape[-1]) - jnp.arange(x.shape[-2])[:, None]
