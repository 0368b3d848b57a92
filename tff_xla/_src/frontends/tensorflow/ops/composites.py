"""Sparse and ragged tensors packed into variants, which is how datasets hold them.

A variant is an item of a NumPy array of objects, so it is moved as strings are.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, attributes, numpy_rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import row_splits


@dataclasses.dataclass(frozen=True, eq=False)
class _Variant:
    parts: Sequence[np.ndarray]


def _variants(node: Node, items: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    if "out_type" in node and node["out_type"] == attributes.STRING:
        raise NotImplementedError("A sparse tensor cannot be serialised to strings.")
    return np.array([_Variant(parts) for parts in items], object)


def _parts(variants: np.ndarray) -> list[Sequence[np.ndarray]]:
    if not all(isinstance(x, _Variant) for x in variants.flat):
        raise NotImplementedError("A sparse tensor cannot be read from strings.")
    return [x.parts for x in variants.flat]


_TO_STRINGS = {"out_type": attributes.STRING}


@numpy_rule("SerializeSparse", defaults=_TO_STRINGS)
def _pack_sparse(node: Node, *parts: np.ndarray) -> np.ndarray:
    return _variants(node, [parts]).repeat(3)


@numpy_rule("SerializeManySparse", defaults=_TO_STRINGS)
def _pack_sparse_rows(
    node: Node, indices: np.ndarray, values: np.ndarray, shape: np.ndarray
) -> np.ndarray:
    masks = (indices[:, 0] == row for row in range(shape[0]))
    rows = [(indices[mask, 1:], values[mask], shape[1:]) for mask in masks]
    return _variants(node, rows)[:, None].repeat(3, axis=1)


@numpy_rule(
    "DeserializeSparse", outputs=("sparse_indices", "sparse_values", "sparse_shape")
)
def _unpack_sparse(node: Node, variants: np.ndarray) -> tuple[np.ndarray, ...]:
    outer = variants.shape[:-1]
    indices, values, shapes = zip(*_parts(variants[..., 0]), strict=True)
    places = np.array(list(np.ndindex(outer)), np.int64)
    places = places.repeat(list(map(len, values)), axis=0)
    return (
        np.concatenate([places, np.concatenate(indices)], axis=1),
        np.concatenate(values),
        np.array([*outer, *np.max(shapes, axis=0)], np.int64),
    )


def _ragged_row(parts: Sequence[np.ndarray], row: int) -> list[np.ndarray]:
    outer, *nested, values = parts
    start, stop = outer[row : row + 2]
    result = []
    for splits in nested:
        result.append(splits[start : stop + 1] - splits[start])
        start, stop = splits[start], splits[stop]
    return [*result, values[start:stop]]


@numpy_rule("RaggedTensorToVariant")
def _pack_ragged(node: Node, *parts: np.ndarray) -> np.ndarray:
    if not node["batched_input"]:
        return _variants(node, [parts]).reshape(())
    if len(parts) == 1:
        return _variants(node, [[row] for row in parts[0]])
    return _variants(node, [_ragged_row(parts, i) for i in range(len(parts[0]) - 1)])


@numpy_rule(
    "RaggedTensorFromVariant",
    outputs=("output_nested_splits", "output_dense_values"),
    defaults={"Tsplits": np.dtype(np.int64)},
)
def _unpack_ragged(
    node: Node, variants: np.ndarray
) -> tuple[list[np.ndarray], np.ndarray]:
    items, dtype = _parts(variants), node["Tsplits"]
    if not variants.ndim:
        return list(items[0][:-1]), items[0][-1]
    if not node["output_ragged_rank"]:
        return [], np.stack([values for [values] in items])
    lengths: list[list[int]] = [
        [size] * int(np.prod(variants.shape[:axis]))
        for axis, size in enumerate(variants.shape[1:], 1)
    ]
    depth = node["output_ragged_rank"] - variants.ndim
    lengths.append([len(parts[0]) - bool(depth) for parts in items])
    lengths += [[n for x in items for n in np.diff(x[level])] for level in range(depth)]
    values = [parts[-1] for parts in items] or [np.zeros(0, node["Tvalues"])]
    return [row_splits(x, dtype) for x in lengths], np.concatenate(values)
