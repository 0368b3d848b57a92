"""Convolutions. Each gradient is JAX's transpose of the one forward function."""

import jax
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays import windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors

_DEFAULTS = {"data_format": "NHWC", "dilations": (), "batch_dims": 1}


@rule("Conv2D", "Conv3D", "DepthwiseConv2dNative", defaults=_DEFAULTS)
def _convolve(node: Node, x: jax.Array, kernel: jax.Array) -> jax.Array:
    if node.op.startswith("Depthwise"):
        kernel = kernel.reshape(*kernel.shape[:2], 1, kernel.shape[2] * kernel.shape[3])
    rank = x.ndim
    channels = windows.channel_axis(node, rank)
    space = [axis for axis in range(1, rank) if axis != channels]
    strides, rates = node["strides"], node["dilations"] or (1,) * rank
    if any(steps[axis] != 1 for steps in (strides, rates) for axis in (0, channels)):
        raise NotImplementedError("Only spatial axes can have strides or dilations.")
    window = [1, *kernel.shape[:-2]]
    window.insert(channels, 1)
    borders = windows.borders(node, x.shape, windows.dilated(window, rates), strides)
    layout = (0, channels, *space)
    return lax.conv_general_dilated(
        x,
        kernel,
        window_strides=[strides[axis] for axis in space],
        padding=[borders[axis] for axis in space],
        rhs_dilation=[rates[axis] for axis in space],
        dimension_numbers=lax.ConvDimensionNumbers(
            layout, (rank - 1, rank - 2, *range(rank - 2)), layout
        ),
        feature_group_count=x.shape[channels] // kernel.shape[-2],
    )


@rule("Conv", defaults=_DEFAULTS)
def _convolve_batches(node: Node, x: jax.Array, kernel: jax.Array) -> jax.Array:
    count = node["batch_dims"]
    y = _convolve(node, lax.collapse(x, 0, count), kernel)
    return y.reshape(*x.shape[:count], *y.shape[1:])


@rule(
    "Conv2DBackpropInput",
    "Conv3DBackpropInputV2",
    "DepthwiseConv2dNativeBackpropInput",
    defaults=_DEFAULTS,
)
def _input_gradient(
    node: Node, sizes: jax.Array, kernel: jax.Array, g: jax.Array
) -> jax.Array:
    shape = list(tensors.shape(sizes))
    if len(shape) == 2:  # Only the height and the width.
        shape.insert(0, g.shape[0])
        shape.insert(windows.channel_axis(node, 4), kernel.shape[-2])
    return windows.transposed(lambda x: _convolve(node, x, kernel), shape, g)


@rule(
    "Conv2DBackpropFilter",
    "Conv3DBackpropFilterV2",
    "DepthwiseConv2dNativeBackpropFilter",
    defaults=_DEFAULTS,
)
def _kernel_gradient(
    node: Node, x: jax.Array, sizes: jax.Array, g: jax.Array
) -> jax.Array:
    shape = tensors.shape(sizes)
    if x.size == 0:
        return lax.full(shape, 0, g.dtype)
    return windows.transposed(lambda kernel: _convolve(node, x, kernel), shape, g)
