"""Sums, extremes, moments and norms along axes, and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops import derivatives
from tff_xla._src.frontends.torch.ops.operands import (
    Dims,
    Result,
    Scalar,
    along,
    cast,
    reduced,
    widened,
)
from tff_xla._src.frontends.torch.ops.registry import layout_rule

Axes = tuple[int, ...]


def _accumulate(
    fn: Callable[..., jax.Array],
    x: Tensor,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    result: Result,
) -> Tensor:
    def total(array: jax.Array, axes: Axes) -> jax.Array:
        return fn(widened(array.astype(result.dtype)), axes, keepdims=True)

    return reduced(x, dims, keepdim, total)


_REDUCTIONS: dict[str, Callable[..., jax.Array]] = {
    "sum": jnp.sum,
    "nansum": jnp.nansum,
    "mean": jnp.mean,
    "prod": jnp.prod,
    "amax max.default": lambda x, axes, **_: _extreme(jnp.max, x, axes),
    "amin min.default": lambda x, axes, **_: _extreme(jnp.min, x, axes),
    "logsumexp": lambda x, axes, **_: _logsumexp(x, axes),
}
for _names, _fn in _REDUCTIONS.items():
    layout_rule(*_names.split())(functools.partial(_accumulate, _fn))


def _extreme(fn: Callable[..., jax.Array], x: jax.Array, axes: Axes) -> jax.Array:
    return fn(derivatives.compared(x), axes, keepdims=True)


def _logsumexp(x: jax.Array, axes: Axes) -> jax.Array:
    top = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-jnp.inf)
    top = jnp.where(jnp.isinf(top), 0, top)
    return top + jnp.log(jnp.exp(x - top).sum(axes, keepdims=True))


def _test(
    fn: Callable[..., jax.Array], x: Tensor, dims: Dims = None, keepdim: bool = False
) -> Tensor:
    if dims == []:  # Unlike other reductions, these then reduce nothing.
        return layouts.plain(x) != 0
    return reduced(x, dims, keepdim, functools.partial(fn, keepdims=True))


layout_rule("all")(functools.partial(_test, jnp.all))
layout_rule("any")(functools.partial(_test, jnp.any))


def _moments(
    x: jax.Array, axes: Axes, correction: Scalar
) -> tuple[jax.Array, jax.Array]:
    x = widened(x)
    mean = x.mean(axes, keepdims=True)
    squares = jnp.real((x - mean) * jnp.conj(x - mean)).sum(axes, keepdims=True)
    count = cast(math.prod(x.shape[axis] for axis in axes), squares.dtype)
    count -= cast(1 if correction is None else correction, squares.dtype)
    return squares / jnp.maximum(count, 0), mean


def _spread(
    finish: Callable[[jax.Array, jax.Array], Any],
    x: Tensor,
    dims: Dims,
    *,
    correction: Scalar = None,
    keepdim: bool = False,
) -> Any:
    return reduced(
        x, dims, keepdim, lambda y, axes: finish(*_moments(y, axes, correction))
    )


for _names, _finish in {
    "var": lambda variance, _: variance,
    "std": lambda variance, _: derivatives.root(variance),
    "var_mean": lambda variance, mean: (variance, mean),
    "std_mean": lambda variance, mean: (derivatives.root(variance), mean),
}.items():
    layout_rule(f"{_names}.correction")(functools.partial(_spread, _finish))


def norm(x: jax.Array, axes: Axes, p: float) -> jax.Array:
    """Keeps the axes. The derivative is 0 wherever `x` or the norm is."""
    if p == 2:
        squares = jnp.real(x * jnp.conj(x))
        return derivatives.root(squares.sum(axes, keepdims=True))
    x = derivatives.absolute(x)
    if math.isinf(p):
        return _extreme(jnp.max if p > 0 else jnp.min, x, axes)
    if p in (0, 1):
        return (x if p else x != 0).sum(axes, x.dtype, keepdims=True)
    return _power(_power(x, p).sum(axes, keepdims=True), 1 / p)


def _power(x: jax.Array, p: float) -> jax.Array:
    return jnp.where(x == 0, 0 if p > 0 else jnp.inf, jnp.where(x == 0, 1, x) ** p)


@layout_rule("linalg_vector_norm", "norm")
def _norm(
    x: Tensor, p: Scalar, dims: Dims = None, keepdim: bool = False, *, result: Result
) -> Tensor:
    def measure(array: jax.Array, axes: Axes) -> jax.Array:
        array = widened(array.astype(jnp.promote_types(array.dtype, result.dtype)))
        return norm(array, axes, 2 if p is None else p)

    return reduced(x, dims, keepdim, measure)


def _running(
    fn: Callable[..., jax.Array], x: Tensor, dim: int, *, result: Result
) -> Tensor:
    return along(x, dim, lambda y, axis: fn(widened(y.astype(result.dtype)), axis))


layout_rule("cumsum")(functools.partial(_running, lax.cumsum))
layout_rule("cumprod")(functools.partial(_running, lax.cumprod))
layout_rule("logcumsumexp")(functools.partial(_running, lax.cumlogsumexp))
