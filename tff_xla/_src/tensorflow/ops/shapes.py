"""Ops that read shapes, change them, or make a tensor from one."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import effects, errors
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import data_movement, tensor_list, tensors

_INT32 = {"out_type": np.dtype(np.int32)}


@op_registry.rule("Shape", "ShapeN", defaults=_INT32, inputs="raw")
def _shape(node: graphs.Node, *values: Any) -> Any:
    return [tensors.from_sizes(x.shape, node["out_type"]) for x in values]


@op_registry.rule("Size", defaults=_INT32, inputs="raw")
def _size(node: graphs.Node, x: Any) -> Any:
    return tensors.from_sizes(math.prod(x.shape), node["out_type"])


@op_registry.rule("Rank", inputs="raw")
def _rank(node: graphs.Node, x: Any) -> Any:
    return np.int32(x.ndim)


@op_registry.rule("Reshape", inputs="raw")
def _reshape(node: graphs.Node, x: Any, shape: Any) -> Any:
    sizes = list(tensors.shape(shape))
    if -1 in sizes:
        axis = sizes.index(-1)
        others = sizes[:axis] + sizes[axis + 1 :]
        have = x.shape
        if 0 in others:  # TensorFlow infers the size from the axes that are not empty.
            have, others = ([n for n in ns if n != 0] for ns in (have, others))
        sizes[axis] = math.prod(have) // math.prod(others)
    if tuple(sizes) == x.shape:
        return x
    return data_movement.move(lambda xp, x: xp.reshape(x, sizes), x, sizes=sizes)


@op_registry.rule("ExpandDims", inputs="raw")
def _expand_dims(node: graphs.Node, x: Any, axis: Any) -> Any:
    where = tensors.integer(axis, "the axis")
    return data_movement.move(lambda xp, x: xp.expand_dims(x, where), x)


@op_registry.rule("Squeeze", defaults={"squeeze_dims": ()}, inputs="raw")
def _squeeze(node: graphs.Node, x: Any) -> Any:
    axes = node["squeeze_dims"] or [
        axis for axis, size in enumerate(x.shape) if tensors.same_size(size, 1)
    ]
    distinct = tuple({axis + x.ndim * (axis < 0) for axis in axes})
    return data_movement.move(lambda xp, x: xp.squeeze(x, distinct), x)


@op_registry.rule("Transpose", inputs="raw")
def _transpose(node: graphs.Node, x: Any, permutation: Any) -> Any:
    axes = tensors.integers(permutation, "the permutation")
    return data_movement.move(lambda xp, x: xp.transpose(x, axes), x)


@op_registry.rule("InvertPermutation", inputs="raw")
def _invert_permutation(node: graphs.Node, x: Any) -> Any:
    xp: Any = np if isinstance(x, np.ndarray) else jnp
    x = x if xp is np else tensors.to_jax(x)
    inverse = xp.argsort(x).astype(x.dtype)
    effects.check(x[inverse] == xp.arange(x.shape[0]), "It is not a permutation.")
    return inverse


def _broadcast(x: Any, sizes: Sequence[tensors.Size]) -> Any:
    if tuple(sizes) == x.shape:
        return x
    return data_movement.move(lambda xp, x: xp.broadcast_to(x, sizes), x, sizes=sizes)


@op_registry.rule("BroadcastTo", inputs="raw")
def _broadcast_to(node: graphs.Node, x: Any, shape: Any) -> Any:
    return _broadcast(x, tensors.shape(shape))


@op_registry.rule("Fill", inputs="raw")
def _fill(node: graphs.Node, shape: Any, value: Any) -> Any:
    return _broadcast(value, tensors.shape(shape))


@op_registry.rule("Empty", inputs="raw")
def _empty(node: graphs.Node, shape: Any) -> Any:
    return data_movement.zeros(tensors.shape(shape), node["dtype"])


@op_registry.rule("ZerosLike", inputs="raw")
def _zeros_like(node: graphs.Node, x: Any) -> Any:
    return tensor_list.zeros_like(x)


@op_registry.rule("OnesLike", inputs="raw")
def _ones_like(node: graphs.Node, x: Any) -> Any:
    return _broadcast(np.ones((), x.dtype), x.shape)


@op_registry.rule("Tile", inputs="raw")
def _tile(node: graphs.Node, x: Any, multiples: Any) -> Any:
    counts = tensors.shape(multiples, "the number of copies")
    pairs = list(zip(counts, x.shape, strict=True))
    sizes = [count * size for count, size in pairs]
    if all(1 in pair for pair in pairs):  # As in the gradient of a sum.
        return _broadcast(x, sizes)

    def tile(xp: Any, x: Any) -> Any:
        spread = xp.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
        copies = xp.broadcast_to(spread, [n for pair in pairs for n in pair])
        return copies.reshape(sizes)

    return data_movement.move(tile, x, sizes=sizes)


@op_registry.rule("Range", inputs="raw")
def _range(node: graphs.Node, start: Any, limit: Any, delta: Any) -> Any:
    step, dtype = tensors.static(delta, "the step").reshape(()), start.dtype
    if step == 0:
        raise ValueError("Requires delta != 0.")
    if isinstance(start, tensors.Sizes) or isinstance(limit, tensors.Sizes):
        first, last = (tensors.size(x, "the length") for x in (start, limit))
        span = (last - first) * int(np.sign(step))
        if not tensors.decide(operator.ge, span, 0):
            raise errors.NotCompilableError("its range may be backwards")
        count = (span + abs(int(step)) - 1) // abs(int(step))
        return tensors.to_jax(start) + jax.lax.iota(dtype, count) * step
    first, last = (tensors.static(x, "the length").reshape(()) for x in (start, limit))
    if first > last if step > 0 else first < last:
        raise ValueError(f"A range cannot go from {first} to {last} by {step}.")
    if dtype.kind in "iu":
        return np.arange(int(first), int(last), int(step)).astype(dtype)
    return first + np.arange(math.ceil(abs((last - first) / step))).astype(dtype) * step


def _aligned(*shapes: Any) -> list[tuple[tensors.Size, ...]]:
    """Lists, for each axis of the broadcast shape, the sizes of the operands."""
    sizes = [tensors.shape(shape) for shape in shapes]
    rank = max(map(len, sizes))
    axes = list(zip(*((1,) * (rank - len(s)) + s for s in sizes), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in axes):
        raise ValueError(f"Incompatible shapes: {sizes[0]} vs. {sizes[1]}.")
    return axes


@op_registry.rule("BroadcastArgs", inputs="raw")
def _broadcast_args(node: graphs.Node, x: Any, y: Any) -> Any:
    return tensors.from_sizes([b if a == 1 else a for a, b in _aligned(x, y)], x.dtype)


@op_registry.rule("BroadcastGradientArgs", outputs=("r0", "r1"), inputs="raw")
def _broadcast_gradient_args(node: graphs.Node, x: Any, y: Any) -> Any:
    axes = _aligned(x, y)
    if tensors.shape(x) == tensors.shape(y):
        axes = []
    # Where a symbolic size is 1, so is the gradient's, and a sum changes nothing.
    return tuple(
        np.array([i for i, pair in enumerate(axes) if pair[side] == 1], x.dtype)
        for side in (0, 1)
    )
