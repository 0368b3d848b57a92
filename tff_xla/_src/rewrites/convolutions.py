"""Convolutions. Inside a loop, XLA has a fast kernel only for channels-last ones."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import structures
from tff_xla._src.rewrites import depthwise, table

_FEW_CHANNELS = 16
_LARGEST_PATCHES = 2**24  # Elements.


@table.rule("conv_general_dilated")
def _convolution(x: Any, kernel: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    rank = x.ndim - 2
    same_types = (
        x.dtype == kernel.dtype == (params["preferred_element_type"] or x.dtype)
    )
    if not 1 <= rank <= 3 or not same_types or x.dtype == bool:
        return None
    (batch, feature, *space), (out, into, *window), result_spec = dimension_numbers
    x = jnp.transpose(x, (batch, *space, feature))
    kernel = jnp.transpose(kernel, (*window, into, out))
    if (result := _channels_last(x, kernel, params)) is None:
        return None
    axes = [result_spec[0], *result_spec[2:], result_spec[1]]
    return jnp.moveaxis(result, range(result.ndim), axes)


def _channels_last(x: Any, kernel: Any, params: Any) -> Any:
    rank, window = x.ndim - 2, kernel.shape[:-2]
    options = {
        name: params[name]
        for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    }
    last = (0, rank + 1, *range(1, rank + 1))
    numbers = lax.ConvDimensionNumbers(last, (rank + 1, rank, *range(rank)), last)

    def direct(x: Any, kernel: Any) -> Any:
        return lax.conv_general_dilated(
            x,
            kernel,
            dimension_numbers=numbers,
            feature_group_count=params["feature_group_count"],
            batch_group_count=params["batch_group_count"],
            precision=params["precision"],
            **options,
        )

    shape = jax.eval_shape(direct, x, kernel).shape
    positions, taps = math.prod(shape[1:-1]), math.prod(window)
    if not positions:
        return None
    if (groups := params["batch_group_count"]) > 1:
        if groups < len(x):
            return None
        return depthwise.gradient(_bordered(x, options), kernel, shape, options)
    if params["feature_group_count"] == x.shape[-1] > 1:
        result = depthwise.convolution(_bordered(x, options), kernel, shape, options)
        if result is not None:
            return result
    if params["feature_group_count"] == 1:
        if taps > positions and taps * positions * len(x) <= _LARGEST_PATCHES:
            return _by_example(x, kernel, shape, options, params["precision"])
        patches = len(x) * positions * taps * x.shape[-1]
        if x.shape[-1] < _FEW_CHANNELS and patches <= _LARGEST_PATCHES:
            return _by_patches(x, kernel, shape, options, params["precision"])
    return direct(table.laid_out(x), table.laid_out(kernel))


def _bordered(x: Any, options: Any) -> Any:
    pairs = zip(options["padding"], options["lhs_dilation"], strict=True)
    config = [(0, 0, 0), *((low, high, d - 1) for (low, high), d in pairs), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def _spread(x: Any, window: Any, shape: Any, options: Any) -> tuple[Any, np.ndarray]:
    """Pads and flattens the space of `x`; also returns each tap's index by position."""
    x = _bordered(x, options)

    def offsets(sizes: Any, steps: Any) -> np.ndarray:
        grid = np.indices(sizes).reshape(len(sizes), -1) * np.array(steps)[:, None]
        return np.ravel_multi_index(tuple(grid), x.shape[1:-1]).astype(np.int32)

    taps = offsets(window, options["rhs_dilation"])
    index = taps[:, None] + offsets(shape[1:-1], options["window_strides"])
    return x.reshape(len(x), -1, x.shape[-1]), index


def _by_patches(x: Any, kernel: Any, shape: Any, options: Any, precision: Any) -> Any:
    """One matrix product, since the direct kernel vectorises over input channels."""
    flat, index = _spread(x, kernel.shape[:-2], shape, options)
    patches = flat.at[:, index.T].get(mode="promise_in_bounds")
    weights = kernel.reshape(-1, shape[-1])
    return jnp.dot(
        patches.reshape(-1, len(weights)), weights, precision=precision
    ).reshape(shape)


def _by_example(x: Any, kernel: Any, shape: Any, options: Any, precision: Any) -> Any:
    """A kernel's gradient: its features are examples, whose patches fit the cache."""
    examples = jnp.swapaxes(x, 0, -1)
    flat, index = _spread(examples, kernel.shape[:-2], shape, options)
    cotangents = jnp.moveaxis(kernel, -2, 0).reshape(len(examples), len(index), -1)

    def add(total: Any, example: Any) -> Any:
        patches = (
            example[0].at[index].get(mode="promise_in_bounds").reshape(len(index), -1)
        )
        product = lax.dot_general(
            patches, example[1], (((0,), (0,)), ((), ())), precision
        )
        return total + product.astype(total.dtype), None

    wide = structures.accumulation_dtype(x.dtype)
    zero = jnp.zeros((index.shape[1] * shape[0], shape[-1]), wide)
    total, _ = lax.scan(add, zero, (flat, cotangents))
    return jnp.moveaxis(
        total.astype(x.dtype).reshape(*shape[1:-1], shape[0], -1), -2, 0
    )
