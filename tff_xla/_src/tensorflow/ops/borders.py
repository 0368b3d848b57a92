"""Ops that add a border to a tensor."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.tensorflow.arrays import windows
from tff_xla._src.tensorflow.graph import Node, rule
from tff_xla._src.tensorflow.strings.string_tensors import moves_strings
from tff_xla._src.tensorflow.values import tensors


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
