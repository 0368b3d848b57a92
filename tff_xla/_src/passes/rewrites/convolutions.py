"""Convolutions. Inside a loop, XLA has a fast kernel only for channels-last ones."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base import dtypes, jaxprs
from tff_xla._src.base.types import PyTree
from tff_xla._src.passes.pipeline import Rewrite
from tff_xla._src.passes.rewrites.layouts import laid_out

_FEW_CHANNELS = 16
_LARGEST_PATCHES = 2**24  # Elements.
_MOST_SHIFTS = 25
_MOVES = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")


def _convolution(x: jax.Array, kernel: jax.Array, **params: Any) -> jax.Array | None:
    same = x.dtype == kernel.dtype == (params["preferred_element_type"] or x.dtype)
    if not 3 <= x.ndim <= 5 or not same or x.dtype == bool:
        return None
    numbers = params["dimension_numbers"]
    (batch, feature, *space), (out, into, *window), result_spec = numbers
    x = jnp.transpose(x, (batch, *space, feature))
    kernel = jnp.transpose(kernel, (*window, into, out))
    if (result := _ChannelsLast(x, kernel, params).fastest()) is None:
        return None
    axes = [result_spec[0], *result_spec[2:], result_spec[1]]
    return jnp.moveaxis(result, range(result.ndim), axes)


class _ChannelsLast:
    """The forms of a convolution of `[batch, *space, in]` with `[*window, in, out]`."""

    def __init__(self, x: jax.Array, kernel: jax.Array, params: dict[str, Any]) -> None:
        self.x, self.kernel, self.params = x, kernel, params
        self.shape = jax.eval_shape(self._direct, x, kernel).shape  # Of the result.
        self.window, self.space = kernel.shape[:-2], self.shape[1:-1]
        self.strides, self.dilations = params["window_strides"], params["rhs_dilation"]

    def fastest(self) -> jax.Array | None:
        """Returns the result, or `None` if no form is better than the original."""
        x, positions, taps = self.x, math.prod(self.space), math.prod(self.window)
        if not positions:
            return None
        if (groups := self.params["batch_group_count"]) > 1:
            fits = groups >= len(x) and positions <= _MOST_SHIFTS
            return self._depthwise_gradient() if fits else None
        groups, channels = self.params["feature_group_count"], x.shape[-1]
        if groups == channels > 1 and taps <= _MOST_SHIFTS:
            return self._depthwise()
        if groups == 1:
            patches = len(x) * positions * taps
            if taps > positions and patches <= _LARGEST_PATCHES:
                return self._by_example()
            if channels < _FEW_CHANNELS and patches * channels <= _LARGEST_PATCHES:
                return self._by_patches()
        return self._direct(laid_out(x), laid_out(self.kernel))

    def _direct(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        rank = x.ndim - 2
        last = (0, rank + 1, *range(1, rank + 1))
        numbers = lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last)
        kept = (*_MOVES, "feature_group_count", "batch_group_count", "precision")
        options = {name: self.params[name] for name in kept}
        return lax.conv_general_dilated(x, kernel, dimension_numbers=numbers, **options)

    def _by_patches(self) -> jax.Array:
        """One matrix product, since `_direct` vectorises over input channels."""
        flat, index = jaxprs.flattened(self.x, self.params, self.window, self.space)
        patches = flat.at[:, index.T].get(mode="promise_in_bounds")
        weights = self.kernel.reshape(-1, self.shape[-1])
        rows, precision = patches.reshape(-1, len(weights)), self.params["precision"]
        return jnp.dot(rows, weights, precision=precision).reshape(self.shape)

    def _by_example(self) -> jax.Array:
        """A kernel's gradient, one example at a time: its patches fit the cache."""
        shape, dtype, precision = self.shape, self.x.dtype, self.params["precision"]
        images = jnp.swapaxes(self.x, 0, -1)
        flat, index = jaxprs.flattened(images, self.params, self.window, self.space)
        cotangents = jnp.moveaxis(self.kernel, -2, 0).reshape(len(flat), len(index), -1)

        def add(total: jax.Array, example: PyTree) -> tuple[jax.Array, None]:
            x, g = example
            patches = x.at[index].get(mode="promise_in_bounds").reshape(len(index), -1)
            product = lax.dot_general(patches, g, (((0,), (0,)), ((), ())), precision)
            return total + product.astype(total.dtype), None

        wide = dtypes.accumulation_dtype(dtype)
        zero = jnp.zeros((index.shape[1] * shape[0], shape[-1]), wide)
        total = lax.scan(add, zero, (flat, cotangents))[0].astype(dtype)
        return jnp.moveaxis(total.reshape(*self.space, shape[0], -1), -2, 0)

    def _depthwise(self) -> jax.Array:
        """Adds one shifted product for each tap."""
        x = jaxprs.bordered(self.x, self.params)
        taps = _wide(self.kernel).reshape(math.prod(self.window), -1)
        x = laid_out(jnp.repeat(x, self.shape[-1] // x.shape[-1], -1))
        views = jaxprs.shifted(x, self.window, self.dilations, self.space, self.strides)
        total: Any = sum(_wide(v) * tap for v, tap in zip(views, taps, strict=True))
        return laid_out(total.astype(x.dtype))

    def _depthwise_gradient(self) -> jax.Array:
        """Here `x` has a group for each channel, and the kernel is the cotangent."""
        x, channels = jaxprs.bordered(self.x, self.params), self.shape[-1]
        examples = jnp.repeat(jnp.swapaxes(x, 0, -1), channels // len(x), -1)
        g = laid_out(_wide(jnp.moveaxis(self.kernel, -2, 0)))
        x = laid_out(examples)
        views = jaxprs.shifted(x, self.space, self.strides, self.window, self.dilations)
        sums = [(_wide(view) * g).reshape(-1, channels).sum(0) for view in views]
        return jnp.stack(sums).astype(x.dtype).reshape(self.shape)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(dtypes.accumulation_dtype(x.dtype))


CONVOLUTIONS = Rewrite("convolutions", {"conv_general_dilated": _convolution})
