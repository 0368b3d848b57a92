"""Primitives that make arrays or move their elements by a fixed pattern."""

import itertools
from typing import Any

import jax
import numpy as np
from jax import lax

from tff_xla._src.base.types import ArrayLike, Arrays
from tff_xla._src.passes.padding import arrays, symbols
from tff_xla._src.passes.padding.registry import Op, rule


@rule("broadcast_in_dim", "empty", "iota", "squeeze", "stack", "transpose", "unstack")
def _whole_axes(op: Op) -> Arrays:
    return op.bind(*op.args)


@rule("dim_as_value")
def _true_size(op: Op) -> list[ArrayLike]:
    return [op.sizes.value(op.params["dim"], op.out_avals[0].dtype)]


@rule("concatenate")
def _concatenate(op: Op) -> Arrays:
    axis = op.params["dimension"]
    [result] = op.bind(*op.args)
    offset, moved = 0, False
    for x, shape in zip(op.args, op.shapes, strict=True):
        # After the first padded piece, each moves up to cover the padding before it.
        if moved := moved or symbols.is_symbolic(offset):
            start = op.sizes.value(offset)
            result = lax.dynamic_update_slice_in_dim(result, x, start, axis)
        offset += shape[axis]
    return [result]


def _rows(
    op: Op, x: jax.Array, axis: int, start: Any, step: Any, count: Any
) -> jax.Array:
    """Returns `count` rows from `start` on, `step` apart."""
    count = op.sizes.bound(count)
    if symbols.names_in([start, step]):
        rows = op.sizes.value(start) + op.sizes.value(step) * arrays.positions(count)
        return arrays.take(x, axis, rows)
    end = min(start + step * count, x.shape[axis])
    return lax.slice_in_dim(x, min(start, end), end, step, axis)


@rule("slice")
def _slice(op: Op) -> Arrays:
    [x] = op.args
    steps = op.params["strides"] or (1,) * x.ndim
    for axis, start in enumerate(op.params["start_indices"]):
        x = _rows(op, x, axis, start, steps[axis], op.out_shape[axis])
    return [x]


@rule("split")
def _split(op: Op) -> Arrays:
    counts = op.params["sizes"]
    starts = itertools.accumulate(counts, initial=0)
    return [
        _rows(op, op.args[0], op.params["axis"], start, 1, count)
        for start, count in zip(starts, counts, strict=False)
    ]


@rule("rev")
def _reverse(op: Op) -> Arrays:
    [x], [shape] = op.args, op.shapes
    for axis in op.params["dimensions"]:
        if symbols.is_symbolic(shape[axis]):
            x = _rows(op, x, axis, shape[axis] - 1, -1, shape[axis])
        else:
            x = lax.rev(x, [axis])
    return [x]


@rule("tile")
def _tile(op: Op) -> Arrays:
    [x], [shape] = op.args, op.shapes
    for axis, repeats in enumerate(op.params["reps"]):
        if repeats != 1:
            rows = arrays.positions(op.sizes.bound(op.out_shape[axis]))
            x = arrays.take(x, axis, rows % op.sizes.value(shape[axis]))
    return [x]


@rule("pad")
def _pad(op: Op) -> Arrays:
    x, fill = op.args
    static = []
    for axis, config in enumerate(op.params["padding_config"]):
        size = op.shapes[0][axis]
        if config == (0, 0, 0) or not symbols.names_in([size, config]):
            static.append(config)
            continue
        static.append((0, 0, 0))
        count, start, step = map(op.sizes.value, (size, config[0], config[2] + 1))
        length = op.sizes.bound(op.out_shape[axis])
        x = arrays.spread(x, axis, count, start, step, length, fill)
    return [lax.pad(x, fill, static) if np.any(static) else x]
