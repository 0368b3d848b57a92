"""Sparse and ragged tensors packed into variants, which is how datasets hold them.

A variant is an item of a NumPy array of objects, so it is moved as strings are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_xla._src.tensorflow.graph import attributes, graphs, op_registry
from tff_xla._src.tensorflow.strings import string_tensors

Array = np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class _Variant:
    parts: Sequence[Array]


def _variants(node: graphs.Node, items: Sequence[Sequence[Array]]) -> Array:
    if "out_type" in node and node["out_type"] == attributes.STRING:
        raise NotImplementedError("A sparse tensor cannot be serialised to strings.")
    return np.array([_Variant(parts) for parts in items], object)


def _parts(variants: Array) -> list[Sequence[Array]]:
    if not all(isinstance(x, _Variant) for x in variants.flat):
        raise NotImplementedError("A sparse tensor cannot be read from strings.")
    return [x.parts for x in variants.flat]


_TO_STRINGS = {"out_type": attributes.STRING}


@op_registry.rule("SerializeSparse", defaults=_TO_STRINGS, inputs="numpy")
def _pack_sparse(node: graphs.Node, *parts: Array) -> Array:
    return _variants(node, [parts]).repeat(3)


@op_registry.rule("SerializeManySparse", defaults=_TO_STRINGS, inputs="numpy")
def _pack_sparse_rows(
    node: graphs.Node, indices: Array, values: Array, shape: Array
) -> Array:
    masks = (indices[:, 0] == row for row in range(shape[0]))
    rows = [(indices[mask, 1:], values[mask], shape[1:]) for mask in masks]
    return _variants(node, rows)[:, None].repeat(3, axis=1)


@op_registry.rule(
    "DeserializeSparse",
    outputs=("sparse_indices", "sparse_values", "sparse_shape"),
    inputs="numpy",
)
def _unpack_sparse(node: graphs.Node, variants: Array) -> Any:
    outer = variants.shape[:-1]
    indices, values, shapes = zip(*_parts(variants[..., 0]), strict=True)
    places = np.array(list(np.ndindex(outer)), np.int64)
    places = places.repeat(list(map(len, values)), axis=0)
    return (
        np.concatenate([places, np.concatenate(indices)], axis=1),
        np.concatenate(values),
        np.array([*outer, *np.max(shapes, axis=0)], np.int64),
    )


def _ragged_row(parts: Sequence[Array], row: int) -> list[Array]:
    outer, *nested, values = parts
    start, stop = outer[row : row + 2]
    result = []
    for splits in nested:
        result.append(splits[start : stop + 1] - splits[start])
        start, stop = splits[start], splits[stop]
    return [*result, values[start:stop]]


@op_registry.rule("RaggedTensorToVariant", inputs="numpy")
def _pack_ragged(node: graphs.Node, *parts: Array) -> Array:
    if not node["batched_input"]:
        return _variants(node, [parts]).reshape(())
    if len(parts) == 1:
        return _variants(node, [[row] for row in parts[0]])
    return _variants(node, [_ragged_row(parts, i) for i in range(len(parts[0]) - 1)])


@op_registry.rule(
    "RaggedTensorFromVariant",
    outputs=("output_nested_splits", "output_dense_values"),
    defaults={"Tsplits": np.dtype(np.int64)},
    inputs="numpy",
)
def _unpack_ragged(node: graphs.Node, variants: Array) -> Any:
    items, dtype = _parts(variants), node["Tsplits"]
    if not variants.ndim:
        return list(items[0][:-1]), items[0][-1]
    if not node["output_ragged_rank"]:
        return [], np.stack([values for [values] in items])
    lengths: list[Any] = [
        [size] * int(np.prod(variants.shape[:axis]))
        for axis, size in enumerate(variants.shape[1:], 1)
    ]
    depth = node["output_ragged_rank"] - variants.ndim
    lengths.append([len(parts[0]) - bool(depth) for parts in items])
    lengths += [[n for x in items for n in np.diff(x[level])] for level in range(depth)]
    values = [parts[-1] for parts in items] or [np.zeros(0, node["Tvalues"])]
    return [string_tensors.row_splits(x, dtype) for x in lengths], np.concatenate(
        values
    )
