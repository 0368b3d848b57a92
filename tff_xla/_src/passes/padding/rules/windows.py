"""Convolutions and pooling. Filled padding acts as the border that they add."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from tff_xla._src.base.types import ArrayLike, Arrays, Shape, Size
from tff_xla._src.passes.padding import arrays, buckets, symbols
from tff_xla._src.passes.padding.registry import Op, rule


class _Slide(NamedTuple):
    """How a window moves along one axis of an operand."""

    axis: int
    window: Size
    stride: int
    border: tuple[Size, Size]
    dilation: int
    window_dilation: int
    steps: Size

    @property
    def mixes_rows(self) -> bool:
        return (self.window, self.border, self.dilation) != (1, (0, 0), 1)


def _prepare(
    op: Op,
    operand: int,
    slides: Sequence[_Slide],
    fill: ArrayLike,
    axes: Sequence[int] = (),
) -> tuple[jax.Array, tuple[tuple[Size, Size], ...], tuple[int, ...]]:
    """Returns a filled operand, and the static borders and dilations to go with it."""
    shape = op.shapes[operand]
    x = op.masked(operand, fill, [*axes, *(s.axis for s in slides if s.mixes_rows)])
    borders, dilations = [], []
    for slide in slides:
        (low, high), dilation, axis = slide.border, slide.dilation, slide.axis
        if symbols.names_in([shape[axis], slide]):
            window = (op.sizes.bound(slide.window) - 1) * slide.window_dilation + 1
            needed = (op.sizes.bound(slide.steps) - 1) * slide.stride + window
            if symbols.is_symbolic(low):
                size, start = op.sizes.value(shape[axis]), op.sizes.value(low)
                length = max(needed, symbols.padded_size(shape[axis] + low))
                scalar = lax.full((), fill, x.dtype)
                x = arrays.spread(x, axis, size, start, dilation, length, scalar)
                low, dilation = 0, 1
            high = max(needed - low - (x.shape[axis] - 1) * dilation - 1, 0)
        borders.append((low, high))
        dilations.append(dilation)
    return x, tuple(borders), tuple(dilations)


@rule("conv_general_dilated")
def _convolution(op: Op) -> Arrays | None:
    params, (lhs, rhs) = op.params, op.shapes
    lhs_axes, rhs_axes, out_axes = params["dimension_numbers"]
    for groups, axis in (
        (params["batch_group_count"], lhs_axes[0]),
        (params["feature_group_count"], lhs_axes[1]),
    ):
        # Padding inside the groups would move their boundaries.
        each = [lhs[axis] // groups, rhs[rhs_axes[0]] // groups]
        if groups != 1 and symbols.names_in(each):
            return None
    moves = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")
    if symbols.names_in([params[name] for name in moves if name != "padding"]):
        return None
    window = [rhs[axis] for axis in rhs_axes[2:]]
    steps = [op.out_shape[axis] for axis in out_axes[2:]]
    columns = (window, *(params[name] for name in moves), steps)
    slides = list(map(_Slide, lhs_axes[2:], *columns))
    x, padding, dilation = _prepare(op, 0, slides, 0, lhs_axes[1:2])
    kernel = op.masked(1, 0, rhs_axes[1:])
    [result] = op.bind(x, kernel, padding=padding, lhs_dilation=dilation)
    if symbols.names_in(steps):  # The result may still be larger than its bound.
        return [result]
    terms = kernel.size // max(kernel.shape[rhs_axes[0]], 1)
    return [buckets.trimmed(op, result, terms, out_axes[:1])]


def _pooling_slides(op: Op, pooled: Shape) -> list[_Slide] | None:
    ones = (1,) * len(pooled)
    window, strides = op.params["window_dimensions"], op.params["window_strides"]
    dilations = [op.params.get(n, ones) for n in ("base_dilation", "window_dilation")]
    if symbols.names_in([window, strides, dilations]):
        return None
    columns = (window, strides, op.params["padding"], *dilations, pooled)
    return list(map(_Slide, range(len(pooled)), *columns))


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(op: Op) -> Arrays | None:
    if (slides := _pooling_slides(op, op.out_shape)) is None:
        return None
    fill = arrays.identity(op.name.removeprefix("reduce_window_"), op.avals[0].dtype)
    x, padding, dilation = _prepare(op, 0, slides, fill)
    return op.bind(x, padding=padding, base_dilation=dilation)


@rule("reduce_window")
def _custom_pool(op: Op) -> Arrays | None:
    slides = _pooling_slides(op, op.out_shape)
    if slides is None or any(
        s.mixes_rows and symbols.names_in([op.shapes[0][s.axis], s]) for s in slides
    ):
        return None
    return op.bind(*op.args)


def _never_selected(op: Op) -> np.ndarray:
    operation = "max" if op.params["select_prim"] is lax.ge_p else "min"
    return arrays.identity(operation, op.avals[1].dtype)


@rule("select_and_gather_add")
def _pool_tangent(op: Op) -> Arrays | None:
    if (slides := _pooling_slides(op, op.out_shape)) is None:
        return None
    tangent, _, _ = _prepare(op, 0, slides, 0)
    x, padding, dilation = _prepare(op, 1, slides, _never_selected(op))
    return op.bind(tangent, x, padding=padding, base_dilation=dilation)


@rule("select_and_scatter_add")
def _pool_cotangent(op: Op) -> Arrays | None:
    if (slides := _pooling_slides(op, op.shapes[0])) is None:
        return None
    x, padding, _ = _prepare(op, 1, slides, _never_selected(op))
    steps = [
        (length + sum(border) - s.window) // s.stride + 1
        for length, border, s in zip(x.shape, padding, slides, strict=True)
    ]
    source = op.masked(0, 0, [s.axis for s in slides if s.mixes_rows])
    source = arrays.fit(source, [max(n, 0) for n in steps])
    [result] = op.bind(source, x, padding=padding)
    for slide in slides:
        if symbols.is_symbolic(low := slide.border[0]):
            rows = arrays.positions(op.args[1].shape[slide.axis]) + op.sizes.value(low)
            result = arrays.take(result, slide.axis, rows)
    return [result]
