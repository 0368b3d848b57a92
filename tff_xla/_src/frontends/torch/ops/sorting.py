"""Ops that rank elements. The gradient goes to the element whose index they return."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import (
    Scalar,
    along,
    is_float,
    promoted,
    reduced,
)
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule
from tff_xla._src.passes import extremes

Ranked = tuple[Tensor, Tensor]  # The values, and their indices.
Choose = Callable[[jax.Array, int], jax.Array]


def _chosen(choose: Choose, x: jax.Array, axis: int) -> Ranked:
    indices = choose(lax.stop_gradient(x), axis).astype(jnp.int32)
    return jnp.take_along_axis(x, indices, axis, mode="promise_in_bounds"), indices


def _one(choose: Choose, x: Tensor, dim: int, keepdim: bool) -> Ranked:
    if not x.ndim:
        return x, jnp.zeros((), int)
    return reduced(x, dim, keepdim, lambda y, axes: _chosen(choose, y, *axes))


def _index(choose: Choose, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if dim is not None:
        return _one(choose, x, dim, keepdim)[1]
    return choose(layouts.plain(x).ravel(), 0).reshape([1] * x.ndim * keepdim)


def _first(fn: Callable[..., jax.Array], x: jax.Array, axis: int) -> jax.Array:
    """JAX cannot lower `fn` with an int64 once 64 bits are switched off again."""
    if x.dtype == jnp.int64:
        extreme = jnp.max if fn is lax.argmax else jnp.min
        fn, x = lax.argmax, x == extreme(x, axis, keepdims=True)
    return jnp.expand_dims(fn(x, axis, jnp.int32), axis)


for _name, _fn in {"max": lax.argmax, "min": lax.argmin}.items():
    _choose = functools.partial(_first, _fn)
    layout_rule(f"{_name}.dim")(functools.partial(_one, _choose))
    layout_rule(f"arg{_name}")(functools.partial(_index, _choose))


@layout_rule("sort")
def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: object = None
) -> Ranked:
    del stable  # It always is.
    choose = functools.partial(jnp.argsort, descending=descending)
    return along(x, dim, functools.partial(_chosen, choose))


@layout_rule("topk")
def _topk(x: Tensor, k: Scalar, dim: int, largest: bool, _sorted: bool) -> Ranked:
    def choose(y: jax.Array, axis: int) -> jax.Array:
        if is_float(y):  # XLA ranks a NaN by its sign, and PyTorch above all numbers.
            y = jnp.where(jnp.isnan(y), jnp.nan, y)
        if not largest:
            y = -y if is_float(y) else ~y
        return lax.top_k(y.swapaxes(axis, -1), k)[1].swapaxes(axis, -1)

    return along(x, dim, functools.partial(_chosen, choose))


def _at_rank(x: jax.Array, axis: int, rank: Scalar) -> jax.Array:
    return lax.dynamic_slice_in_dim(jnp.argsort(x, axis), rank, 1, axis)


@layout_rule("kthvalue")
def _kthvalue(x: Tensor, k: Scalar, dim: int, keepdim: bool) -> Ranked:
    return _one(functools.partial(_at_rank, rank=k - 1), x, dim, keepdim)


def _middle(x: jax.Array, axis: int) -> jax.Array:
    """Returns the index of the lower median, or of the first NaN."""
    nans, middle = jnp.isnan(x), _at_rank(x, axis, (x.shape[axis] - 1) // 2)
    first = _first(lax.argmax, nans, axis)
    return jnp.where(nans.any(axis, keepdims=True), first, middle)


layout_rule("median.dim")(functools.partial(_one, _middle))


@rule("median.default")
def _median(x: jax.Array) -> jax.Array:
    """Elements that equal the median share the gradient."""
    x = extremes.stored(x)
    value = x.ravel()[_middle(x.ravel(), 0)[0]]
    lowest = -jnp.inf if is_float(x) else jnp.iinfo(x.dtype).min
    return jnp.where((x == value) | jnp.isnan(x), x, lowest).max()


def _running(fn: Callable[..., jax.Array], x: Tensor, dim: int) -> Ranked:
    def last_record(y: jax.Array, axis: int) -> jax.Array:
        places = lax.broadcasted_iota(jnp.int32, y.shape, axis)
        y = extremes.stored(y.astype(jnp.uint8) if y.dtype == bool else y)
        is_record = (y == fn(y, axis)) | jnp.isnan(y)
        return lax.cummax(jnp.where(is_record, places, 0), axis)

    return along(x, dim, functools.partial(_chosen, last_record))


layout_rule("cummax")(functools.partial(_running, lax.cummax))
layout_rule("cummin")(functools.partial(_running, lax.cummin))


@rule("searchsorted")
def _searchsorted(
    edges: jax.Array,
    x: Scalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: jax.Array | None = None,
) -> jax.Array:
    del out_int32  # The interpreter casts the result.
    edges, x = promoted(edges, x)
    if sorter is not None:
        edges = jnp.take_along_axis(edges, sorter, -1)
    side = side or ("right" if right else "left")
    search = functools.partial(jnp.searchsorted, side=side)
    for _ in edges.shape[:-1]:
        search = jax.vmap(search)
    return search(edges, x)


@rule("bucketize")
def _bucketize(x: Scalar, edges: jax.Array, **options: Scalar) -> jax.Array:
    return _searchsorted(edges, x, **options)
