"""Tensor lists, which `TensorArray` and the gradients of loops use, and optionals."""

import functools
from collections.abc import Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat, errors
from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.graph.op_registry import shortcut
from tff_xla._src.frontends.tensorflow.interpreter import dynamic_length
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    tensor_list,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import (
    broadcast,
    move,
    zeros,
)
from tff_xla._src.frontends.tensorflow.values.tensor_list import AnyList
from tff_xla._src.passes import effects
from tff_xla._src.passes.padding import Padded


def _partial_shape(x: Tensor) -> tensor_list.PartialShape:
    """Decodes a hint at the shape of the elements, where -1 is unknown."""
    if not x.ndim or not tensors.is_static(x):
        return None
    return tuple(None if size == -1 else size for size in tensors.shape(x))


def _new(dtype: np.dtype, element_shape: Tensor, limit: int | None = None) -> AnyList:
    shape = _partial_shape(element_shape)
    if compat.is_tracing():
        return tensor_list.Buffer(
            dtype, shape, limit, limit, has_room=limit is not None
        )
    return tensor_list.Items(dtype, shape, limit)


def _length(size: Tensor) -> Size:
    if (length := tensors.size(size, "the length of a tensor list")) < 0:
        raise ValueError(f"A tensor list cannot have {length} elements.")
    return length


@raw_rule("EmptyTensorList")
def _empty(node: Node, element_shape: Tensor, most: Tensor) -> AnyList:
    known = tensors.known(most)
    limit = None if known is None or known < 0 else int(known)
    return _new(node["element_dtype"], element_shape, limit)


@raw_rule("TensorListReserve")
def _reserve(node: Node, element_shape: Tensor, size: Tensor) -> AnyList:
    return _new(node["element_dtype"], element_shape).resized(_length(size))


@raw_rule("TensorListFromTensor")
def _from_tensor(node: Node, x: Tensor, element_shape: Tensor) -> AnyList:
    return _new(x.dtype, element_shape).filled(x)


@raw_rule("TensorListResize")
def _resize(node: Node, items: AnyList, size: Tensor) -> AnyList:
    return items.resized(_length(size))


@raw_rule("TensorListLength")
def _list_length(node: Node, items: AnyList) -> Tensor:
    return items.bounded_length()


@raw_rule("TensorListElementShape")
def _element_shape(node: Node, items: AnyList) -> Tensor:
    shape = items.element_shape
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return tensors.from_sizes(sizes, node["shape_type"])


@raw_rule("TensorListGetItem")
def _get(node: Node, items: AnyList, index: Tensor, element_shape: Tensor) -> object:
    return items.get(index, _partial_shape(element_shape))


@raw_rule("TensorListSetItem", defaults={"resize_if_index_out_of_bounds": False})
def _set(node: Node, items: AnyList, index: Tensor, item: object) -> AnyList:
    if node["resize_if_index_out_of_bounds"]:
        items = items.holding(index)
    return items.set(index, item)


@raw_rule("TensorListPushBack")
def _push(node: Node, items: AnyList, item: object) -> AnyList:
    return items.push(item)


@raw_rule("TensorListPopBack", outputs=("output_handle", "tensor"))
def _pop(node: Node, items: AnyList, element_shape: Tensor) -> tuple[AnyList, object]:
    return items.pop(_partial_shape(element_shape))


def _varies(items: AnyList) -> TypeGuard[tensor_list.Buffer]:
    """Tells whether the data decide how long a list is."""
    return not tensors.is_static(items.length)


@raw_rule("TensorListStack", defaults={"num_elements": -1})
def _stack(node: Node, items: AnyList, element_shape: Tensor) -> Array | Padded:
    hint = _partial_shape(element_shape)
    if _varies(items) and node["num_elements"] == -1:
        return dynamic_length.first(items.all_rows(hint), to_jax(items.length))
    stacked = items.stack(hint)
    if node["num_elements"] not in (-1, stacked.shape[0]):
        raise ValueError(f"Expected a list of {node['num_elements']} elements.")
    return stacked


@raw_rule("TensorListGather")
def _gather(
    node: Node, items: AnyList, indices: Tensor, element_shape: Tensor
) -> Array:
    hint = _partial_shape(element_shape)
    if isinstance(items, tensor_list.Items):
        rows = tuple(items.get(i, hint) for i in np.asarray(indices))
        return items.replace(items=rows).stack(hint)
    read = jax.vmap(lambda i: to_jax(items.get(i, hint)))
    return read(to_jax(indices))


@raw_rule("TensorListScatterIntoExistingList")
def _scatter(node: Node, items: AnyList, x: Tensor, indices: Tensor) -> AnyList:
    where = tensors.integers(indices, "the length of a tensor list")
    if len(where) != x.shape[0] or min(where, default=0) < 0:
        raise ValueError("A tensor list needs one index, from 0, for each row.")
    items = items.holding(np.array(max(where, default=-1), np.int32))
    for row, index in enumerate(where):
        item = move(lambda _, x, row=row: x[row, ...], x)
        items = items.set(np.array(index, np.int32), item)
    return items


@raw_rule("TensorListScatter", "TensorListScatterV2")
def _scatter_new(
    node: Node, x: Tensor, indices: Tensor, shape: Tensor, *size: Tensor
) -> AnyList:
    length = max(tensors.integer(size[0], "the length"), 0) if size else 0
    return _scatter(node, _new(x.dtype, shape).resized(length), x, indices)


def _concat_first(stacked: jax.Array, length: jax.Array) -> tuple[Any, Any]:
    """Joins the first `length` elements, and also returns their numbers of rows."""
    count, rows, *rest = stacked.shape
    if tensors.is_symbolic(rows):
        raise errors.NotCompilableError("the shapes in a tensor list vary")
    joined = dynamic_length.first(stacked.reshape(count * rows, *rest), length * rows)
    return joined, dynamic_length.first(jnp.full(count, rows, np.int64), length)


@raw_rule(
    "TensorListConcat",
    "TensorListConcatV2",
    outputs=("tensor", "lengths"),
    defaults={"element_shape": None},
)
def _concat(node: Node, items: AnyList, *hints: Tensor) -> tuple[Any, Any]:
    hint = _partial_shape(hints[0]) if hints else node["element_shape"]
    if _varies(items):
        return _concat_first(items.all_rows(hint), to_jax(items.length))
    if isinstance(items, tensor_list.Buffer):
        stacked = items.stack(hint)
        count, rows, *rest = stacked.shape
        lengths = broadcast(tensors.from_sizes(rows, np.int64), [count])
        return stacked.reshape(count * rows, *rest), lengths
    given = [x.shape for x in items.items if x is not None]
    shape: Any = given[0] if given else hint or items.element_shape
    first, *rest = shape
    leading = list(np.asarray(hints[1])) if hints else []
    leading += [first] * len(items.items)
    parts = [
        items.replace(items=(x,)).get(0, (leading[i], *rest))
        for i, x in enumerate(items.items)
    ]
    joined = np.concatenate([zeros((0, *rest), items.dtype), *parts])
    return joined, np.array(list(map(len, parts)), np.int64)


@raw_rule("TensorListSplit")
def _split(node: Node, x: Tensor, element_shape: Tensor, lengths: Tensor) -> AnyList:
    sizes = tensors.integers(lengths, "the shape of an element")
    if sum(sizes) != x.shape[0]:
        raise ValueError(f"The lengths {sizes} do not add up to {x.shape[0]}.")
    items, end = _new(x.dtype, element_shape).resized(len(sizes)), 0
    for index, size in enumerate(sizes):
        rows = slice(end, end := end + size)
        item = move(lambda _, x, rows=rows: x[rows], x)
        items = items.set(np.array(index, np.int32), item)
    return items


@shortcut("AddN")
def _add_lists(node: Node, *values: object) -> object:
    if not isinstance(values[0], tensor_list.TensorList | tensor_list.Optional):
        return NotImplemented
    return functools.reduce(tensor_list.add, values)


@raw_rule("OptionalFromValue")
def _some(node: Node, *values: object) -> tensor_list.Optional:
    return tensor_list.Optional(np.array(True), list(values))


@raw_rule("OptionalNone")
def _none(node: Node) -> tensor_list.Optional:
    return tensor_list.Optional(np.array(False), None)


@raw_rule("OptionalHasValue")
def _has_value(node: Node, optional: tensor_list.Optional) -> Tensor:
    return optional.has_value


@raw_rule("OptionalGetValue")
def _get_value(node: Node, optional: tensor_list.Optional) -> Sequence[object]:
    message = "The given optional does not have a value."
    if optional.values is None:
        raise ValueError(message)
    effects.check(optional.has_value, message)
    return optional.values
