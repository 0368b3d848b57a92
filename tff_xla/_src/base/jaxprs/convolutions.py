"""The steps that turn a convolution into slices and products."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Ints = Sequence[int]


def bordered(x: jax.Array, params: Mapping[str, Any], space: Ints = ()) -> jax.Array:
    """Applies a convolution's padding and input dilation to `x`.

    `space` lists the spatial axes; by default, all but the first and the last.
    """
    config = [(0, 0, 0)] * x.ndim
    axes = space or range(1, 1 + len(params["padding"]))
    for i, (low, high) in enumerate(params["padding"]):
        config[axes[i]] = low, high, params["lhs_dilation"][i] - 1
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def flattened(
    x: jax.Array, params: Mapping[str, Any], taps: Ints, outputs: Ints
) -> tuple[jax.Array, np.ndarray]:
    """Pads and flattens the space of `x`; also gives where each tap reads.

    `taps` and `outputs` are the spatial sizes of the window and of the result.
    """
    x = bordered(x, params)

    def offsets(sizes: Ints, steps: Ints) -> np.ndarray:
        grid = np.indices(sizes).reshape(len(sizes), -1) * np.array(steps)[:, None]
        return np.ravel_multi_index(tuple(grid), x.shape[1:-1]).astype(np.int32)

    first = offsets(taps, params["rhs_dilation"])
    index = first[:, None] + offsets(outputs, params["window_strides"])
    return x.reshape(len(x), -1, x.shape[-1]), index


def shifted(
    x: jax.Array, shifts: Ints, step: Ints, sizes: Ints, stride: Ints
) -> Iterator[jax.Array]:
    """Yields a slice of `x` for each point of a grid, in row-major order.

    The grid has the shape `shifts`, and its points are `step` apart. Each slice starts
    at its point, and has `sizes` elements `stride` apart. The first and the last axis
    of `x` are kept whole.
    """
    for shift in np.ndindex(*shifts):
        yield window(x, np.multiply(shift, step), sizes, stride)


def window(x: jax.Array, start: np.ndarray, sizes: Ints, stride: Ints) -> jax.Array:
    """Returns one of the slices of `shifted`."""
    stop = start + (np.array(sizes, int) - 1) * stride + 1
    limits = [len(x), *stop.tolist(), x.shape[-1]]
    return lax.slice(x, [0, *start.tolist(), 0], limits, [1, *stride, 1])
