"""Ops that read or change shapes, or make a tensor of a given one."""

import math
import operator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, Shape
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule, rule
from tff_xla._src.frontends.tensorflow.interpreter import dynamic_length
from tff_xla._src.frontends.tensorflow.strings.string_tensors import moves_strings
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    tensor_list,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import (
    broadcast,
    move,
    reshape,
    zeros,
)
from tff_xla._src.passes import effects
from tff_xla._src.passes.padding import Padded

_INT32 = {"out_type": np.dtype(np.int32)}


@raw_rule("Shape", "ShapeN", defaults=_INT32)
def _shape(node: Node, *values: Tensor) -> list[Tensor]:
    return [tensors.from_sizes(x.shape, node["out_type"]) for x in values]


@raw_rule("Size", defaults=_INT32)
def _size(node: Node, x: Tensor) -> Tensor:
    return tensors.from_sizes(math.prod(x.shape), node["out_type"])


@raw_rule("Rank")
def _rank(node: Node, x: Tensor) -> np.int32:
    return np.int32(x.ndim)


@raw_rule("Reshape")
def _reshape(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    sizes = list(tensors.shape(shape))
    if -1 in sizes:
        axis = sizes.index(-1)
        others = sizes[:axis] + sizes[axis + 1 :]
        have = list(x.shape)
        if 0 in others:  # TensorFlow infers the size from the axes that are not empty.
            have, others = ([n for n in ns if n != 0] for ns in (have, others))
        sizes[axis] = math.prod(have) // math.prod(others)
    return reshape(x, sizes)


@raw_rule("ExpandDims")
def _expand_dims(node: Node, x: Tensor, axis: Tensor) -> Tensor:
    where = tensors.integer(axis, "the axis")
    return move(lambda xp, x: xp.expand_dims(x, where), x)


@raw_rule("Squeeze", defaults={"squeeze_dims": ()})
def _squeeze(node: Node, x: Tensor) -> Tensor:
    axes = node["squeeze_dims"] or [
        axis for axis, size in enumerate(x.shape) if tensors.same_size(size, 1)
    ]
    distinct = tuple({axis + x.ndim * (axis < 0) for axis in axes})
    return move(lambda xp, x: xp.squeeze(x, distinct), x)


@raw_rule("Transpose")
def _transpose(node: Node, x: Tensor, permutation: Tensor) -> Tensor:
    axes = tensors.integers(permutation, "the permutation")
    return move(lambda xp, x: xp.transpose(x, axes), x)


@raw_rule("InvertPermutation")
def _invert_permutation(node: Node, x: Tensor) -> Array:
    xp, (order,) = tensors.namespace(x)
    inverse = xp.argsort(order).astype(x.dtype)
    effects.check(order[inverse] == xp.arange(x.shape[0]), "It is not a permutation.")
    return inverse


@raw_rule("BroadcastTo")
def _broadcast_to(node: Node, x: Tensor, shape: Tensor) -> Tensor:
    return broadcast(x, tensors.shape(shape))


@raw_rule("Fill")
def _fill(node: Node, shape: Tensor, value: Tensor) -> Tensor:
    return broadcast(value, tensors.shape(shape))


@raw_rule("Empty")
def _empty(node: Node, shape: Tensor) -> Tensor:
    return zeros(tensors.shape(shape), node["dtype"])


@raw_rule("ZerosLike")
def _zeros_like(node: Node, x: object) -> object:
    return tensor_list.zeros_like(x)


@raw_rule("OnesLike")
def _ones_like(node: Node, x: Tensor) -> Tensor:
    return broadcast(np.ones((), x.dtype), x.shape)


@raw_rule("Tile")
def _tile(node: Node, x: Tensor, multiples: Tensor) -> Tensor:
    counts = tensors.shape(multiples, "the number of copies")
    pairs = list(zip(counts, x.shape, strict=True))
    sizes = [count * size for count, size in pairs]
    if all(1 in pair for pair in pairs):  # As in the gradient of a sum.
        return broadcast(x, sizes)

    def tile(xp: ModuleType, x: Array) -> Array:
        spread = xp.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
        copies = xp.broadcast_to(spread, [n for pair in pairs for n in pair])
        return copies.reshape(sizes)

    return move(tile, x, sizes=sizes)


@raw_rule("Range")
def _range(node: Node, start: Tensor, limit: Tensor, delta: Tensor) -> Array | Padded:
    step, dtype = tensors.static(delta, "the step").reshape(()), start.dtype
    if step == 0:
        raise ValueError("Requires delta != 0.")
    if dtype.kind == "i" and not all(map(tensors.is_static, (start, limit))):
        return dynamic_length.counted(start, limit, int(step))
    if isinstance(start, tensors.Sizes) or isinstance(limit, tensors.Sizes):
        begin, end = (tensors.size(x, "the length") for x in (start, limit))
        span = (end - begin) * int(np.sign(step))
        if not tensors.decide(operator.ge, span, 0):
            raise errors.NotCompilableError("its range may be backwards")
        count: Any = (span + abs(int(step)) - 1) // abs(int(step))
        return to_jax(start) + jax.lax.iota(dtype, count) * step
    first, last = (tensors.static(x, "the length").reshape(()) for x in (start, limit))
    if first > last if step > 0 else first < last:
        raise ValueError(f"A range cannot go from {first} to {last} by {step}.")
    if dtype.kind in "iu":
        return np.arange(int(first), int(last), int(step)).astype(dtype)
    return first + np.arange(math.ceil(abs((last - first) / step))).astype(dtype) * step


def _aligned(*shapes: Tensor) -> list[Shape]:
    """Lists, for each axis of the broadcast shape, the sizes of the operands."""
    sizes = [tensors.shape(shape) for shape in shapes]
    rank = max(map(len, sizes))
    axes = list(zip(*((1,) * (rank - len(s)) + s for s in sizes), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in axes):
        raise ValueError(f"Incompatible shapes: {sizes[0]} vs. {sizes[1]}.")
    return axes


@raw_rule("BroadcastArgs")
def _broadcast_args(node: Node, x: Tensor, y: Tensor) -> Tensor:
    return tensors.from_sizes([b if a == 1 else a for a, b in _aligned(x, y)], x.dtype)


@raw_rule("BroadcastGradientArgs", outputs=("r0", "r1"))
def _broadcast_gradient_args(
    node: Node, x: Tensor, y: Tensor
) -> tuple[np.ndarray, ...]:
    axes = _aligned(x, y)
    if tensors.shape(x) == tensors.shape(y):
        axes = []
    # Where a symbolic size is 1, so is the gradient's, and a sum changes nothing.
    return tuple(
        np.array([i for i, pair in enumerate(axes) if pair[side] == 1], x.dtype)
        for side in (0, 1)
    )


@rule("OneHot", defaults={"axis": -1})
@moves_strings
def _one_hot(
    node: Node, indices: jax.Array, depth: jax.Array, on: jax.Array, off: jax.Array
) -> jax.Array:
    axis = indices.ndim if node["axis"] == -1 else node["axis"]
    shape = (*indices.shape[:axis], tensors.size(depth), *indices.shape[axis:])
    dtype = jnp.promote_types(indices.dtype, np.int32)
    places = lax.broadcasted_iota(dtype, shape, axis)
    return jnp.where(jnp.expand_dims(indices.astype(dtype), axis) == places, on, off)


@rule("UnravelIndex")
def _unravel_index(node: Node, indices: jax.Array, dims: jax.Array) -> jax.Array:
    effects.check(dims > 0, f"The sizes must be positive, in {node}.")
    inside = (indices >= 0) & (indices < jnp.prod(dims))
    effects.check(inside, f"An index is out of bound, in {node}.")
    return jnp.stack(jnp.unravel_index(indices, list(dims)))


@rule("LinSpace")
def _lin_space(
    node: Node, start: jax.Array, stop: jax.Array, n: jax.Array
) -> jax.Array:
    if (count := tensors.integer(n, "the count")) <= 0:
        raise ValueError(f"The count must be positive, not {count}.")
    if count == 1:
        return start[None]
    step = rounding.quotient(stop - start, count - 1)
    offsets = rounding.product(step, lax.iota(start.dtype, count))
    return (start + offsets).at[0].set(start).at[-1].set(stop)
