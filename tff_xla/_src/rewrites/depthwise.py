"""Depthwise convolutions as shifted products. All arrays have their channels last."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import structures
from tff_xla._src.rewrites import table

_MOST_SHIFTS = 25


def convolution(x: Any, kernel: Any, shape: Sequence[int], options: Any) -> Any:
    """Adds one product for each tap. `x` is padded already."""
    window, space = kernel.shape[:-2], shape[1:-1]
    if math.prod(window) > _MOST_SHIFTS:
        return None
    taps = _wide(kernel).reshape(math.prod(window), -1)
    x = table.laid_out(jnp.repeat(x, shape[-1] // x.shape[-1], -1))
    steps = options["rhs_dilation"], options["window_strides"]
    views = _shifted(x, window, space, *steps)
    total: Any = sum(_wide(view) * tap for view, tap in zip(views, taps, strict=True))
    return table.laid_out(total.astype(x.dtype))


def gradient(x: Any, kernel: Any, shape: Sequence[int], options: Any) -> Any:
    """The kernel's gradient: `x` has a group for each channel, and `kernel` is `g`."""
    window, space = kernel.shape[:-2], shape[1:-1]
    if math.prod(space) > _MOST_SHIFTS:
        return None
    examples = jnp.repeat(jnp.swapaxes(x, 0, -1), shape[-1] // len(x), -1)
    g = _wide(jnp.moveaxis(kernel, -2, 0))
    steps = options["window_strides"], options["rhs_dilation"]
    views = _shifted(table.laid_out(examples), space, window, *steps)
    g = table.laid_out(g)
    sums = [(_wide(view) * g).reshape(-1, shape[-1]).sum(0) for view in views]
    return jnp.stack(sums).astype(x.dtype).reshape(shape)


def _shifted(x: Any, shifts: Any, sizes: Any, step: Any, stride: Any) -> Iterator[Any]:
    """Yields a strided part of the space of `x` for each shift."""
    for shift in np.ndindex(*shifts):
        start = np.multiply(shift, step)
        stop = start + (np.array(sizes) - 1) * stride + 1
        yield lax.slice(
            x,
            [0, *start.tolist(), 0],
            [len(x), *stop.tolist(), x.shape[-1]],
            [1, *stride, 1],
        )


def _wide(x: Any) -> Any:
    return x.astype(structures.accumulation_dtype(x.dtype))
