"""Ops on sparse tensors where the data decides how many entries the result has."""

from collections.abc import Sequence

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule

Arrays = tuple[np.ndarray, ...]

_SPARSE = ("output_indices", "output_values", "output_shape")


def _union(*indices: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns the distinct indices in order, and where each input's went."""
    distinct, slots = np.unique(np.concatenate(indices), axis=0, return_inverse=True)
    ends = np.cumsum([len(x) for x in indices])
    return distinct, np.split(slots.ravel(), ends[:-1])


def _aligned(*inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the union of two tensors' indices, both values there, and the overlap."""
    a_indices, a, a_shape, b_indices, b, b_shape = inputs
    if not np.array_equal(a_shape, b_shape):
        raise ValueError(f"Operands' shapes do not match: {a_shape} and {b_shape}.")
    indices, (a_slots, b_slots) = _union(a_indices, b_indices)
    values = np.zeros((2, len(indices)), a.dtype)
    np.add.at(values[0], a_slots, a)
    np.add.at(values[1], b_slots, b)
    return indices, values, np.intersect1d(a_slots, b_slots)


@numpy_rule("SparseAdd", outputs=("sum_indices", "sum_values", "sum_shape"))
def _add(node: Node, *inputs: np.ndarray) -> Arrays:
    indices, (a, b), overlap = _aligned(*inputs[:6])
    total = a + b
    dropped = overlap[~(np.abs(total[overlap]) >= inputs[6])]
    return np.delete(indices, dropped, 0), np.delete(total, dropped), inputs[2]


@numpy_rule("SparseSparseMaximum", "SparseSparseMinimum", outputs=_SPARSE[:2])
def _extreme(node: Node, *inputs: np.ndarray) -> Arrays:
    indices, values, _ = _aligned(*inputs)
    return indices, values.max(0) if "Max" in node.op else values.min(0)


def _look_up(indices: np.ndarray, values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Returns a sparse tensor's values at the `wanted` indices."""
    distinct, (slots, wanted_slots) = _union(indices, wanted)
    table = np.zeros(len(distinct), values.dtype)
    table[slots] = values
    return table[wanted_slots]


@numpy_rule("SparseAddGrad", outputs=("a_val_grad", "b_val_grad"))
def _add_gradient(
    node: Node, grad: np.ndarray, a: np.ndarray, b: np.ndarray, at: np.ndarray
) -> Arrays:
    return _look_up(at, grad, a), _look_up(at, grad, b)


@numpy_rule(
    "SparseReduceSumSparse",
    "SparseReduceMaxSparse",
    outputs=_SPARSE,
    defaults={"keep_dims": False},
)
def _reduce(
    node: Node,
    indices: np.ndarray,
    values: np.ndarray,
    shape: np.ndarray,
    axes: np.ndarray,
) -> Arrays:
    kept = np.ones(len(shape), bool)
    kept[axes] = False
    groups, [slots] = _union(indices * kept)
    result = np.zeros(len(groups), values.dtype)
    if "Max" in node.op:
        result[slots] = values
    (np.maximum if "Max" in node.op else np.add).at(result, slots, values)
    if node["keep_dims"]:
        return groups, result, np.where(kept, shape, 1)
    return groups[:, kept], result, shape[kept]


@numpy_rule(
    "SparseFillEmptyRows",
    outputs=(*_SPARSE[:2], "empty_row_indicator", "reverse_index_map"),
)
def _fill_empty_rows(
    node: Node,
    indices: np.ndarray,
    values: np.ndarray,
    shape: np.ndarray,
    default: np.ndarray,
) -> Arrays:
    if np.any((indices[:, 0] < 0) | (indices[:, 0] >= shape[0])):
        raise ValueError(f"A row of the sparse tensor is not in [0, {shape[0]}).")
    empty = np.bincount(indices[:, 0], minlength=shape[0]) == 0
    added = np.zeros((empty.sum(), len(shape)), np.int64)
    added[:, 0] = np.flatnonzero(empty)
    every = np.concatenate([indices, added])
    filled = np.concatenate([values, np.full(len(added), default, values.dtype)])
    order = np.argsort(every[:, 0], kind="stable")
    return every[order], filled[order], empty, np.argsort(order)[: len(indices)]


@numpy_rule("SparseFillEmptyRowsGrad", outputs=("d_values", "d_default_value"))
def _fill_empty_rows_gradient(
    node: Node, slots: np.ndarray, grad: np.ndarray
) -> Arrays:
    return grad[slots], np.delete(grad, slots).sum(dtype=grad.dtype)


@numpy_rule("SparseConcat", outputs=_SPARSE)
def _concat(node: Node, *inputs: np.ndarray) -> Arrays:
    count = len(inputs) // 3
    shapes = np.stack(inputs[2 * count :])
    along = np.eye(shapes.shape[1], dtype=bool)[node["concat_dim"]]
    if np.any(shapes[:, ~along] != shapes[0, ~along]):
        raise ValueError(f"Input shapes must match: {shapes.tolist()}.")
    offsets = (shapes.cumsum(0) - shapes) * along
    indices = np.concatenate(list(map(np.add, inputs[:count], offsets)))
    order = np.lexsort(indices.T[::-1])
    values = np.concatenate(inputs[count : 2 * count])
    return indices[order], values[order], shapes[-1] + offsets[-1]


def _window(
    sparse: Sequence[np.ndarray], start: np.ndarray, size: np.ndarray
) -> Arrays:
    indices, values, shape = sparse
    inside = np.all((indices >= start) & (indices - start < size), axis=1)
    return indices[inside] - start, values[inside], np.clip(shape - start, 0, size)


@numpy_rule("SparseSlice", outputs=_SPARSE)
def _slice(node: Node, *inputs: np.ndarray) -> Arrays:
    return _window(inputs[:3], *inputs[3:])


@numpy_rule("SparseSliceGrad")
def _slice_gradient(
    node: Node,
    grad: np.ndarray,
    indices: np.ndarray,
    start: np.ndarray,
    sliced: np.ndarray,
) -> np.ndarray:
    return _look_up(sliced + start, grad, indices)


@numpy_rule("SparseSplit", outputs=_SPARSE)
def _split(node: Node, axis: np.ndarray, *sparse: np.ndarray) -> tuple[Arrays, ...]:
    shape, count = sparse[2], node["num_split"]
    if not 1 <= count <= shape[axis]:
        raise ValueError(f"Cannot split a size of {shape[axis]} into {count}.")
    along = np.eye(len(shape), dtype=bool)[axis]
    sizes = shape[axis] // count + (np.arange(count) < shape[axis] % count)
    parts = [
        _window(sparse, along * (end - size), np.where(along, size, shape))
        for size, end in zip(sizes, sizes.cumsum(), strict=True)
    ]
    return tuple(zip(*parts, strict=True))
