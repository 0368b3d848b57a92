"""Tensor lists, which `TensorArray` and the gradients of loops use, and optionals."""

import functools
from typing import Any

import jax
import numpy as np

from tff_xla._src import compat, effects
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import data_movement, tensor_list, tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


def _partial_shape(x: Any) -> tensor_list.PartialShape:
    """Decodes a hint at the shape of the elements, where -1 is unknown."""
    if not x.ndim or (not isinstance(x, tensors.Sizes) and tensors.known(x) is None):
        return None
    return tuple(None if size == -1 else size for size in tensors.shape(x))


def _new(dtype: np.dtype, element_shape: Any, limit: Any = None) -> Any:
    shape = _partial_shape(element_shape)
    if compat.is_tracing():
        return tensor_list.Buffer(
            dtype, shape, limit, limit, has_room=limit is not None
        )
    return tensor_list.Items(dtype, shape, limit)


def _length(size: Any) -> tensors.Size:
    if (length := tensors.size(size, "the length of a tensor list")) < 0:
        raise ValueError(f"A tensor list cannot have {length} elements.")
    return length


@_rule("EmptyTensorList")
def _empty(node: graphs.Node, element_shape: Any, most: Any) -> Any:
    known = tensors.known(most)
    limit = None if known is None or known < 0 else int(known)
    return _new(node["element_dtype"], element_shape, limit)


@_rule("TensorListReserve")
def _reserve(node: graphs.Node, element_shape: Any, size: Any) -> Any:
    return _new(node["element_dtype"], element_shape).resized(_length(size))


@_rule("TensorListFromTensor")
def _from_tensor(node: graphs.Node, x: Any, element_shape: Any) -> Any:
    return _new(x.dtype, element_shape).filled(x)


@_rule("TensorListResize")
def _resize(node: graphs.Node, items: Any, size: Any) -> Any:
    return items.resized(_length(size))


@_rule("TensorListLength")
def _list_length(node: graphs.Node, items: Any) -> Any:
    return items.length


@_rule("TensorListElementShape")
def _element_shape(node: graphs.Node, items: Any) -> Any:
    shape = items.element_shape
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return tensors.from_sizes(sizes, node["shape_type"])


@_rule("TensorListGetItem")
def _get(node: graphs.Node, items: Any, index: Any, element_shape: Any) -> Any:
    return items.get(index, _partial_shape(element_shape))


def _grown(items: Any, size: tensors.Size) -> Any:
    length = tensors.size(items.length, "the length of a tensor list")
    return items.resized(size) if size > length else items


@_rule("TensorListSetItem", defaults={"resize_if_index_out_of_bounds": False})
def _set(node: graphs.Node, items: Any, index: Any, item: Any) -> Any:
    if node["resize_if_index_out_of_bounds"]:
        items = _grown(items, tensors.size(index, "the length of a tensor list") + 1)
    return items.set(index, item)


@_rule("TensorListPushBack")
def _push(node: graphs.Node, items: Any, item: Any) -> Any:
    return items.push(item)


@_rule("TensorListPopBack", outputs=("output_handle", "tensor"))
def _pop(node: graphs.Node, items: Any, element_shape: Any) -> Any:
    return items.pop(_partial_shape(element_shape))


@_rule("TensorListStack", defaults={"num_elements": -1})
def _stack(node: graphs.Node, items: Any, element_shape: Any) -> Any:
    stacked = items.stack(_partial_shape(element_shape))
    if node["num_elements"] not in (-1, stacked.shape[0]):
        raise ValueError(f"Expected a list of {node['num_elements']} elements.")
    return stacked


@_rule("TensorListGather")
def _gather(node: graphs.Node, items: Any, indices: Any, element_shape: Any) -> Any:
    hint = _partial_shape(element_shape)
    if isinstance(items, tensor_list.Items):
        rows = tuple(items.get(i, hint) for i in np.asarray(indices))
        return items.but(items=rows).stack(hint)
    read = jax.vmap(lambda i: tensors.to_jax(items.get(i, hint)))
    return read(tensors.to_jax(indices))


def _scatter(items: Any, x: Any, indices: Any) -> Any:
    where = tensors.integers(indices, "the length of a tensor list")
    if len(where) != x.shape[0] or min(where, default=0) < 0:
        raise ValueError("A tensor list needs one index, from 0, for each row.")
    items = _grown(items, max(where, default=-1) + 1)
    for row, index in enumerate(where):
        item = data_movement.move(lambda _, x, row=row: x[row, ...], x)
        items = items.set(np.array(index, np.int32), item)
    return items


@_rule("TensorListScatter", "TensorListScatterV2")
def _scatter_new(
    node: graphs.Node, x: Any, indices: Any, shape: Any, *size: Any
) -> Any:
    length = max(tensors.integer(size[0], "the length"), 0) if size else 0
    return _scatter(_new(x.dtype, shape).resized(length), x, indices)


@_rule("TensorListScatterIntoExistingList")
def _scatter_into(node: graphs.Node, items: Any, x: Any, indices: Any) -> Any:
    return _scatter(items, x, indices)


@_rule(
    "TensorListConcat",
    "TensorListConcatV2",
    outputs=("tensor", "lengths"),
    defaults={"element_shape": None},
)
def _concat(node: graphs.Node, items: Any, *hints: Any) -> Any:
    hint = _partial_shape(hints[0]) if hints else node["element_shape"]
    if isinstance(items, tensor_list.Buffer):
        stacked = items.stack(hint)
        count, rows, *rest = stacked.shape
        lengths = data_movement.move(
            lambda xp, x: xp.broadcast_to(x, (count,)),
            tensors.from_sizes(rows, np.int64),
            sizes=[count],
        )
        return stacked.reshape(count * rows, *rest), lengths
    given = [x.shape for x in items.items if x is not None]
    first, *rest = given[0] if given else hint or items.element_shape
    leading = list(np.asarray(hints[1])) if hints else []
    leading += [first] * len(items.items)
    parts = [
        items.but(items=(x,)).get(0, (leading[i], *rest))
        for i, x in enumerate(items.items)
    ]
    joined = np.concatenate([data_movement.zeros((0, *rest), items.dtype), *parts])
    return joined, np.array(list(map(len, parts)), np.int64)


@_rule("TensorListSplit")
def _split(node: graphs.Node, x: Any, element_shape: Any, lengths: Any) -> Any:
    sizes = tensors.integers(lengths, "the shape of an element")
    if sum(sizes) != x.shape[0]:
        raise ValueError(f"The lengths {sizes} do not add up to {x.shape[0]}.")
    items, end = _new(x.dtype, element_shape).resized(len(sizes)), 0
    for index, size in enumerate(sizes):
        rows = slice(end, end := end + size)
        item = data_movement.move(lambda _, x, rows=rows: x[rows], x)
        items = items.set(np.array(index, np.int32), item)
    return items


@op_registry.shortcut("AddN")
def _add_lists(node: graphs.Node, *values: Any) -> Any:
    if not isinstance(values[0], tensor_list.TensorList | tensor_list.Optional):
        return NotImplemented
    return functools.reduce(tensor_list.add, values)


@_rule("OptionalFromValue")
def _some(node: graphs.Node, *values: Any) -> Any:
    return tensor_list.Optional(np.array(True), list(values))


@_rule("OptionalNone")
def _none(node: graphs.Node) -> Any:
    return tensor_list.Optional(np.array(False), None)


@_rule("OptionalHasValue")
def _has_value(node: graphs.Node, optional: tensor_list.Optional) -> Any:
    return optional.has_value


@_rule("OptionalGetValue")
def _get_value(node: graphs.Node, optional: tensor_list.Optional) -> Any:
    message = "The given optional does not have a value."
    if optional.values is None:
        raise ValueError(message)
    effects.check(optional.has_value, message)
    return optional.values
