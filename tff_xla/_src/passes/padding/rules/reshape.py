"""Reshapes. Only those that merge or split an inner padded axis move data."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Arrays, Shape
from tff_xla._src.passes.padding import arrays, symbols
from tff_xla._src.passes.padding.registry import Op, rule
from tff_xla._src.passes.padding.sizes import Sizes


@rule("reshape")
def _reshape(op: Op) -> Arrays:
    [x], [shape] = op.args, op.shapes
    if (order := op.params["dimensions"]) is not None:
        x, shape = lax.transpose(x, order), tuple(shape[axis] for axis in order)
    return [reshape(op.sizes, x, shape, op.out_shape)]


def reshape(sizes: Sizes, x: jax.Array, old: Shape, new: Shape) -> jax.Array:
    """Reshapes the contents of `x` from the true shape `old` to `new`."""
    groups = list(_groups(old, new))
    if all(is_contiguous(a) and is_contiguous(b) for a, b in groups) and (
        [_room(sizes, a) for a, _ in groups] == [_room(sizes, b) for _, b in groups]
    ):
        return lax.reshape(x, sizes.bounds(new))
    x = lax.reshape(x, [_room(sizes, source) for source, _ in groups])
    for axis, (source, target) in enumerate(groups):
        if is_contiguous(source) and is_contiguous(target):
            x = arrays.resize(x, axis, _room(sizes, target))
            continue
        index = arrays.positions(_room(sizes, target))
        if not is_contiguous(target):
            index = _recode(index, sizes.bounds(target), _true(sizes, target))
        if not is_contiguous(source):
            index = _recode(index, _true(sizes, source), sizes.bounds(source))
        x = arrays.take(x, axis, index)
    return lax.reshape(x, sizes.bounds(new))


def is_contiguous(shape: Shape) -> bool:
    """Tells whether all the padding comes after all the contents, in memory."""
    return not symbols.names_in([size for size in shape if size != 1][1:])


def _room(sizes: Sizes, shape: Shape) -> int:
    return math.prod(sizes.bounds(shape))


def _true(sizes: Sizes, shape: Shape) -> tuple[jax.Array, ...]:
    return tuple(jnp.maximum(sizes.value(size), np.int32(1)) for size in shape)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """Cuts both shapes into the shortest runs of axes with equal products."""
    cuts = (
        (i, j)
        for i in range(1, len(old))
        for j in range(1, len(new))
        if math.prod(old[:i]) == math.prod(new[:j])
        and math.prod(old[i:]) == math.prod(new[j:])
    )
    if (cut := next(cuts, None)) is None:
        yield old, new
    else:
        yield old[: cut[0]], new[: cut[1]]
        yield from _groups(old[cut[0] :], new[cut[1] :])


def _recode(
    index: jax.Array, source: Sequence[Any], target: Sequence[Any]
) -> jax.Array:
    """Turns a flat index into `source` into that of the same element of `target`."""
    result: Any = np.int32(0)
    stride: Any = np.int32(1)
    for old, new in zip(source[:0:-1], target[:0:-1], strict=True):
        old = lax.convert_element_type(old, np.int32)
        result += lax.rem(index, old) * stride
        index, stride = lax.div(index, old), stride * new
    return result + index * stride
