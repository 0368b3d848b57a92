"""Ops that look at each position of a sliding window in turn."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.tensorflow.arrays import windows
from tff_xla._src.tensorflow.graph import Node, rule


@rule("ExtractImagePatches", "ExtractVolumePatches", defaults={"rates": ()})
def _patches(node: Node, x: jax.Array) -> jax.Array:
    taps = windows.taps(node, x, 0, node["ksizes"], node["strides"], node["rates"])
    return jnp.concatenate(list(taps), -1)


def _sums(node: Node, x: jax.Array, kernel: jax.Array, fill: float) -> jax.Array:
    """Returns the image plus the kernel, stacked by position in the window."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError("Only floats can be dilated.")
    window = (1, *kernel.shape[:2], 1)
    taps = list(windows.taps(node, x, fill, window, node["strides"], node["rates"]))
    return jnp.stack(taps) + kernel.reshape(len(taps), 1, 1, 1, kernel.shape[2])


@rule("Dilation2D")
def _dilate(node: Node, x: jax.Array, kernel: jax.Array) -> jax.Array:
    sums = _sums(node, x, kernel, -np.inf)
    return jnp.nanmax(sums, 0, initial=jnp.finfo(x.dtype).min)


@rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def _dilate_grad(
    node: Node, x: jax.Array, kernel: jax.Array, g: jax.Array
) -> jax.Array:
    sums, pull = jax.vjp(lambda x, k: _sums(node, x, k, -np.inf), x, kernel)
    first = jax.nn.one_hot(jnp.nanargmax(sums, 0), len(sums), dtype=bool, axis=0)
    return pull(jnp.where(first, g[None], 0))[node.op.endswith("Filter")]
