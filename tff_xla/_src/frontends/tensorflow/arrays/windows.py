"""What the ops that slide a window over an image have in common."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Node

# Sizes before and after each axis. JAX takes symbolic ones, but annotates `int`.
Borders = list[tuple[Any, Any]]


def channel_axis(node: Node, rank: int) -> int:
    """Returns the axis of the channels, by the node's `data_format`."""
    layout = node["data_format"]
    if layout in ("NCHW", "NCDHW", "CHANNELS_FIRST"):
        return 1
    if layout in ("NHWC", "NDHWC", "CHANNELS_LAST"):
        return rank - 1
    raise NotImplementedError(f"The data format {layout} is not supported.")


def borders(
    node: Node, shape: Sequence[Any], window: Sequence[int], strides: Sequence[int]
) -> Borders:
    """Returns what the node's `padding` adds before and after every axis."""
    if node["padding"] == "EXPLICIT":
        flat = node["explicit_paddings"]
        return list(zip(flat[::2], flat[1::2], strict=True))
    return [
        (0, 0) if k == 1 else lax.padtype_to_pads([n], [k], [s], node["padding"])[0]
        for n, k, s in zip(shape, window, strides, strict=True)
    ]


def dilated(window: Sequence[int], rates: Sequence[int]) -> list[int]:
    """Returns the extent of a window with gaps."""
    return [(k - 1) * rate + 1 for k, rate in zip(window, rates, strict=True)]


def taps(
    node: Node,
    x: jax.Array,
    fill: float,
    window: Sequence[int],
    strides: Sequence[int],
    rates: Sequence[int] | None = None,
) -> Iterator[jax.Array]:
    """Yields what each position of the window sees, in row-major order."""
    rates = rates or (1,) * x.ndim
    extent = dilated(window, rates)
    config = [(*border, 0) for border in borders(node, x.shape, extent, strides)]
    x = lax.pad(x, lax.full((), fill, x.dtype), config)
    for position in itertools.product(*map(range, window)):
        start = [i * rate for i, rate in zip(position, rates, strict=True)]
        stop = [i + n - k + 1 for i, n, k in zip(start, x.shape, extent, strict=True)]
        yield lax.slice(x, start, stop, strides)


def transposed(
    linear: Callable[[jax.Array], jax.Array], shape: Sequence[Size], gradient: jax.Array
) -> jax.Array:
    """Pulls `gradient` back to an input of `shape`, just as JAX's autodiff would."""
    like = jax.ShapeDtypeStruct(tuple(shape), gradient.dtype)
    return jax.linear_transpose(linear, like)(gradient)[0]
