"""Pools over one to three axes, which run with the channels last."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import dtypes
from tff_xla._src.base.types import Shape, Size
from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.convolutions import per_axis
from tff_xla._src.frontends.torch.ops.registry import F, layout_rule


class _Slide(NamedTuple):
    """How the window moves along one axis."""

    pixels: Size
    outputs: Size
    taps: int
    stride: int
    border: int
    dilation: int

    @property
    def padding(self) -> tuple[int, Any]:
        """With `ceil_mode`, the last window may reach beyond the border."""
        end = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        return self.border, jax.core.max_dim(end - self.pixels - self.border, 0)


def _pool(name: str, *counts: int) -> Callable[[F], F]:
    """Enters `fn(x, outputs, *options)`, whose `x` ends in the window's axes and C."""

    def run(
        fn: Callable[..., Any], count: int, x: Tensor, *args: Any, result: Any
    ) -> Any:
        channel = x.ndim - count - 1
        order = *range(channel), *range(channel + 1, x.ndim), channel
        outputs = jax.tree.leaves(result)[0].shape[-count:]
        pooled = fn(layouts.stored(x, order), outputs, *args)
        return jax.tree.map(lambda y: layouts.tensor(y, order), pooled)

    def enter(fn: F) -> F:
        for count in counts:
            layout_rule(name.format(count))(functools.partial(run, fn, count))
        return fn

    return enter


def _slides(
    x: jax.Array,
    outputs: Shape,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1,),
) -> list[_Slide]:
    count = len(outputs)
    options = (
        per_axis(x, count) for x in (window, stride or window, padding, dilation)
    )
    return list(map(_Slide, x.shape[-count - 1 : -1], outputs, *options))


def _reduced(x: jax.Array, first: Any, fn: Any, slides: Sequence[_Slide]) -> jax.Array:
    still = _Slide(1, 1, 1, 1, 0, 1)
    axes = [*[still] * (x.ndim - len(slides) - 1), *slides, still]
    window, strides = [s.taps for s in axes], [s.stride for s in axes]
    return lax.reduce_window(x, first, fn, window, strides, [s.padding for s in axes])


def _lowest(dtype: np.dtype) -> np.ndarray:
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return np.array(-np.inf if is_float else np.iinfo(dtype).min, dtype)


@_pool("max_pool{}d", 1, 2, 3)
def _max_pool(x: jax.Array, outputs: Shape, *options: Any) -> jax.Array:
    slides = _slides(x, outputs, *options[:4])
    if any(slide.dilation > 1 for slide in slides):  # JAX has no gradient for that.
        return _max_with_indices(x, slides)[0]
    return _reduced(x, _lowest(x.dtype), lax.max, slides)


@_pool("max_pool{}d_with_indices", 2, 3)
def _max_pool_with_indices(x: jax.Array, outputs: Shape, *options: Any) -> Any:
    return _max_with_indices(x, _slides(x, outputs, *options[:4]))


def _max_with_indices(x: jax.Array, slides: Sequence[_Slide]) -> list[jax.Array]:
    """The first of equal elements wins, and so does a NaN."""

    def taps(array: jax.Array, fill: Any) -> list[jax.Array]:
        leading = [(0, 0)] * (array.ndim - len(slides) - 1)
        pads: Any = [*leading, *(slide.padding for slide in slides), (0, 0)]
        padded = jnp.pad(array, pads, constant_values=fill)
        starts = [range(0, s.taps * s.dilation, s.dilation) for s in slides]
        cuts = [
            [slice(i, i + (s.outputs - 1) * s.stride + 1, s.stride) for i in each]
            for s, each in zip(slides, starts, strict=True)
        ]
        return [padded[..., *cut, :] for cut in itertools.product(*cuts)]

    pixels = [slide.pixels for slide in slides]
    places = jnp.arange(math.prod(pixels)).reshape(*pixels, 1)
    (best, index), *rest = zip(taps(x, _lowest(x.dtype)), taps(places, -1), strict=True)
    for value, place in rest:
        wins = (value > best) | jnp.isnan(value) | (index < 0)
        best, index = jnp.where(wins, value, best), jnp.where(wins, place, index)
    return [best, jnp.broadcast_to(index, best.shape)]


@_pool("avg_pool{}d", 1, 2, 3)
def _avg_pool(
    x: jax.Array,
    outputs: Shape,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> jax.Array:
    slides = _slides(x, outputs, window, stride, padding)
    x = x.astype(dtypes.accumulation_dtype(x.dtype))
    total = _reduced(x, np.zeros((), x.dtype), lax.add, slides)
    if divisor or not (ceil_mode or (any(padding) and not count_include_pad)):
        return total / (divisor or math.prod(slide.taps for slide in slides))
    count = jnp.ones((), x.dtype)
    for slide in slides:
        starts = jnp.arange(slide.outputs) * slide.stride - slide.border
        extra = slide.border * count_include_pad
        ends = jnp.minimum(starts + slide.taps, jnp.asarray(slide.pixels) + extra)
        count = count[..., None] * (ends - jnp.maximum(starts, -extra))
    return total / count[..., None]


def _bins(pixels: Any, outputs: Any) -> jax.Array:
    """Tells for each output of an adaptive pool which pixels it covers."""
    output, pixel = jnp.arange(outputs)[:, None], jnp.arange(pixels)
    return ((pixel + 1) * outputs > output * pixels) & (
        pixel * outputs < (output + 1) * pixels
    )


@_pool("adaptive_avg_pool{}d", 1, 2, 3)
@_pool("_adaptive_avg_pool{}d", 2, 3)
def _adaptive_avg_pool(x: jax.Array, outputs: Shape, _: object) -> jax.Array:
    axes = dict(zip(range(x.ndim - len(outputs) - 1, x.ndim), outputs, strict=False))
    if whole := [axis for axis, size in axes.items() if size == 1]:
        x = x.mean(whole, keepdims=True)
    for axis, size in axes.items():
        if size != x.shape[axis]:
            bins = _bins(x.shape[axis], size)
            shares = (bins / bins.sum(1, keepdims=True)).astype(x.dtype)
            x = jnp.tensordot(x, shares, (axis, 1), precision="highest")
            x = jnp.moveaxis(x, -1, axis)
    return x


@_pool("adaptive_max_pool{}d", 2, 3)
def _adaptive_max_pool(x: jax.Array, outputs: Shape, _: object) -> list[jax.Array]:
    """It takes the last axis first, so that the first of equal elements wins."""
    pixels = x.shape[-len(outputs) - 1 : -1]
    index = jnp.broadcast_to(jnp.arange(math.prod(pixels)).reshape(*pixels, 1), x.shape)
    for axis, size in zip(range(x.ndim - 2, -1, -1), outputs[::-1], strict=False):
        x, index = jnp.moveaxis(x, axis, -1), jnp.moveaxis(index, axis, -1)
        bins = _bins(x.shape[-1], size)
        best = jnp.where(bins, x[..., None, :], -np.inf).argmax(-1)
        best = jnp.maximum(best, bins.argmax(-1))  # If all of a bin is -inf.
        x, index = (
            jnp.moveaxis(jnp.take_along_axis(y, best, -1), -1, axis) for y in (x, index)
        )
    return [x, index]
