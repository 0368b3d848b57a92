"""Ops that cut tensors apart and put them together."""

import itertools
from collections.abc import Sequence

import jax
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.arrays import strided_slice
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    data_movement,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import move
from tff_xla._src.passes import effects


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"The axis {axis} is out of range for rank {rank}.")
    return axis % rank


@raw_rule("StridedSlice", defaults=strided_slice.DEFAULTS)
def _strided_slice(node: Node, x: Tensor, *spec: Tensor) -> Tensor:
    return strided_slice.resolve(node, x.shape, *spec).read(x)


@raw_rule("StridedSliceGrad", defaults=strided_slice.DEFAULTS)
def _strided_slice_grad(node: Node, shape: Tensor, *rest: Tensor) -> Tensor:
    *spec, gradient = rest
    sizes = tensors.shape(shape)
    return strided_slice.resolve(node, sizes, *spec).spread(gradient, sizes)


@raw_rule("TensorStridedSliceUpdate", defaults=strided_slice.DEFAULTS)
def _strided_slice_update(node: Node, x: Tensor, *rest: Tensor) -> Tensor:
    *spec, value = rest
    return strided_slice.resolve(node, x.shape, *spec).write(x, value)


@raw_rule("Slice")
def _slice(node: Node, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    message = "A slice is out of the range of its tensor."
    sizes = list(tensors.shape(size))
    if -1 not in sizes and not tensors.is_static(begin):
        starts = to_jax(begin)
        room = [n - size for n, size in zip(x.shape, sizes, strict=True)]
        last = to_jax(tensors.from_sizes(room, starts.dtype))
        effects.check((starts >= 0) & (starts <= last), message)
        return lax.dynamic_slice(to_jax(x), list(starts), sizes)
    first = tensors.shape(begin, "the size of a slice")
    for axis, (start, n) in enumerate(zip(first, x.shape, strict=True)):
        sizes[axis] = n - start if sizes[axis] == -1 else sizes[axis]
        if start < 0 or sizes[axis] < 0 or start + sizes[axis] > n:
            raise ValueError(message)
    return data_movement.window(x, first, sizes)


@raw_rule("Pack", defaults={"axis": 0})
def _pack(node: Node, *values: Tensor) -> Tensor:
    packed = move(lambda xp, *xs: xp.stack(xs, node["axis"]), *values)
    if isinstance(packed, jax.core.Tracer) and packed.ndim == 1:
        return tensors.Mixed(packed, lambda: None, 0, values)
    return packed


@raw_rule("Unpack", defaults={"axis": 0})
def _unpack(node: Node, x: Tensor) -> list[Tensor]:
    axis = _axis(node["axis"], x.ndim)
    if not tensors.same_size(x.shape[axis], node["num"]):
        raise ValueError(f"Cannot unpack {x.shape[axis]} rows into {node['num']}.")
    return [
        move(lambda xp, x: xp.squeeze(x, axis), part)
        for part in _split(x, axis, [1] * node["num"])
    ]


@raw_rule("Concat", "ConcatV2")
def _concat(node: Node, *inputs: Tensor) -> Tensor:
    axis, *values = inputs if node.op == "Concat" else (inputs[-1], *inputs[:-1])
    where = tensors.integer(axis, "the axis")
    return move(lambda xp, *xs: xp.concatenate(xs, where), *values)


@raw_rule("ConcatOffset")
def _concat_offset(node: Node, axis: Tensor, *shapes: Tensor) -> list[Tensor]:
    sizes = list(map(tensors.shape, shapes))
    where = _axis(tensors.integer(axis, "the axis"), rank := len(sizes[0]))
    starts = itertools.accumulate((shape[where] for shape in sizes[:-1]), initial=0)
    return [
        tensors.from_sizes(
            [n if i == where else 0 for i in range(rank)], shapes[0].dtype
        )
        for n in starts
    ]


def _split(x: Tensor, axis: int, sizes: Sequence[Size]) -> list[Tensor]:
    if sum(sizes) != x.shape[axis]:
        raise ValueError(f"Cannot split a size of {x.shape[axis]} into {list(sizes)}.")
    starts = itertools.accumulate(sizes, initial=0)
    return [
        data_movement.window(
            x,
            [start if i == axis else 0 for i in range(x.ndim)],
            [*x.shape[:axis], size, *x.shape[axis + 1 :]],
        )
        for size, start in zip(sizes, starts, strict=False)
    ]


@raw_rule("Split")
def _split_evenly(node: Node, axis: Tensor, x: Tensor) -> list[Tensor]:
    where, count = _axis(tensors.integer(axis, "the axis"), x.ndim), node["num_split"]
    return _split(x, where, [x.shape[where] // count] * count)


@raw_rule("SplitV")
def _split_by_sizes(
    node: Node, x: Tensor, splits: Tensor, axis: Tensor
) -> list[Tensor]:
    where = _axis(tensors.integer(axis, "the axis"), x.ndim)
    sizes = list(tensors.shape(splits))
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[where] - sum(sizes) - 1
    if any(size < 0 for size in sizes):
        raise ValueError(f"Cannot split a size of {x.shape[where]} into {sizes}.")
    return _split(x, where, sizes)
