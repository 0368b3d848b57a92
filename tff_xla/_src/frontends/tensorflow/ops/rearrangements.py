"""Ops that reorder the elements of a tensor, or add a border to it."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays import windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import moves_strings
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects


@rule("Reverse", "ReverseV2")
@moves_strings
def _reverse(node: Node, x: jax.Array, axes: jax.Array) -> jax.Array:
    chosen = tensors.static(axes, "the axis")
    chosen = np.flatnonzero(chosen) if node.op == "Reverse" else chosen
    return jnp.flip(x, chosen.tolist()) if x.ndim else x


@rule("ReverseSequence", defaults={"batch_dim": 0})
@moves_strings
def _reverse_sequence(node: Node, x: jax.Array, lengths: jax.Array) -> jax.Array:
    axis, batch = node["seq_dim"], node["batch_dim"]
    fits = (lengths >= 0) & (lengths <= x.shape[axis])
    effects.check(fits, f"A sequence length is out of range, in {node}.")
    shape = [n if a in (axis, batch) else 1 for a, n in enumerate(x.shape)]
    ends = lax.broadcast_in_dim(lengths, shape, [batch])
    places = lax.broadcasted_iota(lengths.dtype, shape, axis)
    sources = jnp.where(places < ends, ends - 1 - places, places)
    return jnp.take_along_axis(x, sources, axis, mode="clip")


@rule("Roll")
@moves_strings
def _roll(node: Node, x: jax.Array, shifts: jax.Array, axes: jax.Array) -> jax.Array:
    if x.size == 0:
        return x
    for shift, axis in zip(
        shifts.ravel(), tensors.integers(axes, "the axis"), strict=True
    ):
        size = tensors.scalar(x.shape[axis], shift.dtype)
        sources = (lax.iota(shift.dtype, x.shape[axis]) - shift % size) % size
        x = jnp.take(x, sources, axis, mode="clip")
    return x


def _blocks(
    node: Node, inputs: Sequence[jax.Array]
) -> tuple[tuple[int, ...], np.ndarray]:
    """Returns the shape of a block, and the paddings or crops."""
    margins = tensors.symbolic(inputs[-1], "the padding")
    if any(margin < 0 for margin in margins.flat):
        raise ValueError(f"Negative paddings or crops: {margins.tolist()}.")
    if len(inputs) == 1:
        return (node["block_size"],) * 2, margins
    return tensors.integers(inputs[0], "the block"), margins


def _pad_space(x: jax.Array, margins: np.ndarray) -> jax.Array:
    config = [(0, 0, 0)] * x.ndim
    config[1 : 1 + len(margins)] = [(low, high, 0) for low, high in margins]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


@rule("SpaceToBatch", "SpaceToBatchND")
def _space_to_batch(node: Node, x: jax.Array, *inputs: jax.Array) -> jax.Array:
    block, paddings = _blocks(node, inputs)
    x, rank = _pad_space(x, paddings), len(block)
    batch, rest = x.shape[0], x.shape[1 + rank :]
    space = [n // k for n, k in zip(x.shape[1:], block, strict=False)]
    pairs = [n for pair in zip(space, block, strict=True) for n in pair]
    x = x.reshape(batch, *pairs, *rest)
    x = jnp.moveaxis(x, range(2, 2 * rank + 1, 2), range(rank))
    return x.reshape(batch * math.prod(block), *space, *rest)


@rule("BatchToSpace", "BatchToSpaceND")
def _batch_to_space(node: Node, x: jax.Array, *inputs: jax.Array) -> jax.Array:
    block, crops = _blocks(node, inputs)
    rank, batch = len(block), x.shape[0] // math.prod(block)
    space = [n * k for n, k in zip(x.shape[1:], block, strict=False)]
    rest = x.shape[1 + rank :]
    x = x.reshape(*block, batch, *x.shape[1:])
    x = jnp.moveaxis(x, range(rank), range(2, 2 * rank + 1, 2))
    return _pad_space(x.reshape(batch, *space, *rest), -crops)


@rule("SpaceToDepth", "DepthToSpace", defaults={"data_format": "NHWC"})
@moves_strings
def _trade_depth(node: Node, x: jax.Array) -> jax.Array:
    k, channels = node["block_size"], windows.channel_axis(node, 4)
    x = jnp.moveaxis(x, channels, 3)
    n, h, w, c = x.shape
    if node.op == "SpaceToDepth":
        split, shape = (n, h // k, k, w // k, k, c), (n, h // k, w // k, c * k * k)
    else:
        split, shape = (n, h, w, k, k, c // k**2), (n, h * k, w * k, c // k**2)
    return jnp.moveaxis(x.reshape(split).swapaxes(2, 3).reshape(shape), 3, channels)


def _widths(paddings: jax.Array) -> windows.Borders:
    widths = tensors.symbolic(paddings, "the padding")
    if any(width < 0 for width in widths.flat):
        raise ValueError(f"Paddings must be non-negative, not {widths.tolist()}.")
    return [(low, high) for low, high in widths]


@rule("Pad", "PadV2")
@moves_strings
def _pad(
    node: Node, x: jax.Array, paddings: jax.Array, fill: jax.Array | None = None
) -> jax.Array:
    fill = jnp.zeros((), x.dtype) if fill is None else fill
    return lax.pad(x, fill, [(*width, 0) for width in _widths(paddings)])


@rule("MirrorPad")
@moves_strings
def _mirror_pad(node: Node, x: jax.Array, paddings: jax.Array) -> jax.Array:
    edge = int(node["mode"] == "REFLECT")
    for axis, (low, high) in enumerate(_widths(paddings)):
        if (low, high) == (0, 0):
            continue
        end = x.shape[axis] - edge
        if low > end or high > end:
            raise ValueError(f"Paddings must be no greater than {end} on axis {axis}.")
        before = lax.rev(lax.slice_in_dim(x, edge, edge + low, axis=axis), [axis])
        after = lax.rev(lax.slice_in_dim(x, end - high, end, axis=axis), [axis])
        x = lax.concatenate([before, x, after], axis)
    return x


@rule("MirrorPadGrad")
def _mirror_pad_grad(node: Node, g: jax.Array, paddings: jax.Array) -> jax.Array:
    shape = [n - sum(w) for n, w in zip(g.shape, _widths(paddings), strict=True)]
    return windows.transposed(lambda x: _mirror_pad(node, x, paddings), shape, g)
