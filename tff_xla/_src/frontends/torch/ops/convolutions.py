"""Convolutions, which run with the channels last."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import layout_rule


def per_axis(values: Sequence[int], count: int) -> tuple[int, ...]:
    """PyTorch takes one number for all the axes of a window."""
    return tuple(values) * (count if len(values) == 1 else 1)


@layout_rule("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    count, order = x.ndim - 2, layouts.channels_last(x.ndim)
    stride, padding, dilation, output_padding = (
        per_axis(each, count) for each in (stride, padding, dilation, output_padding)
    )
    kernel = layouts.stored(weight, layouts.kernel_order(x.ndim))
    pads, spread = [(p, p) for p in padding], None
    if transposed:
        *window, outputs, inputs = kernel.shape
        kernel = jnp.flip(kernel, range(count))
        kernel = kernel.reshape(*window, outputs, groups, inputs // groups)
        kernel = kernel.swapaxes(-1, -3).reshape(*window, -1, groups * outputs)
        sides = zip(window, dilation, padding, output_padding, strict=True)
        pads = [(d * (k - 1) - p, d * (k - 1) - p + more) for k, d, p, more in sides]
        stride, spread = (1,) * count, stride
    window_axes = "DHW"[-count:]
    numbers = f"N{window_axes}C", f"{window_axes}IO", f"N{window_axes}C"
    y = lax.conv_general_dilated(
        layouts.stored(x, order),
        kernel,
        stride,
        pads,
        spread,
        dilation,
        numbers,
        groups,
    )
    return layouts.tensor(y if bias is None else y + layouts.plain(bias), order)
