"""Ops on ragged tensors, which arrive as their flat values and their row partitions."""

from collections.abc import Sequence

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import row_splits


def _places(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each element of the rows its row, and its position in that row."""
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - row_splits(lengths, np.int64)[rows]


def _coordinates(nested_lengths: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Returns, for each axis, the index of every flat value."""
    columns = [np.arange(len(nested_lengths[0]))]
    for lengths in nested_lengths:
        rows, positions = _places(lengths)
        columns = [*(column[rows] for column in columns), positions]
    return columns


@numpy_rule(
    "RaggedRange",
    outputs=("rt_nested_splits", "rt_dense_values"),
    defaults={"Tsplits": np.dtype(np.int64)},
)
def _range(node: Node, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    starts, limits, deltas = np.broadcast_arrays(*map(np.atleast_1d, inputs))
    if not deltas.all():
        raise ValueError("Requires delta != 0.")
    lengths = np.ceil((limits - starts) / deltas).clip(0).astype(np.int64)
    # TensorFlow adds the step again and again, which matters for floats.
    rows = [
        np.cumsum([start, *[delta] * length], dtype=starts.dtype)[:-1]
        for start, delta, length in zip(starts, deltas, lengths, strict=True)
    ]
    return row_splits(lengths, node["Tsplits"]), np.concatenate([starts[:0], *rows])


@numpy_rule("RaggedGather", outputs=("output_nested_splits", "output_dense_values"))
def _gather(node: Node, *inputs: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    *nested, values, indices = inputs
    if np.any((indices < 0) | (indices >= len(nested[0]) - 1)):
        raise ValueError(f"An index is not in [0, {len(nested[0]) - 1}).")
    result = [
        row_splits([size] * int(np.prod(indices.shape[:axis])), nested[0].dtype)
        for axis, size in enumerate(indices.shape[1:], 1)
    ]
    chosen = indices.ravel()
    for splits in nested:
        lengths = np.diff(splits)[chosen]
        rows, positions = _places(lengths)
        chosen = splits[chosen][rows] + positions
        result.append(row_splits(lengths, splits.dtype))
    return result, values[chosen]


@numpy_rule(
    "RaggedTensorToSparse",
    outputs=("sparse_indices", "sparse_values", "sparse_dense_shape"),
)
def _to_sparse(node: Node, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    *nested, values = inputs
    lengths = list(map(np.diff, nested))
    rows, *inner = np.indices(values.shape).reshape(values.ndim, -1)
    indices = np.stack([*(x[rows] for x in _coordinates(lengths)), *inner], -1)
    shape = [len(lengths[0]), *(x.max(initial=0) for x in lengths), *values.shape[1:]]
    return indices, values.ravel(), np.array(shape, np.int64)


@numpy_rule("RaggedTensorToTensor")
def _to_dense(
    node: Node,
    shape: np.ndarray,
    values: np.ndarray,
    default: np.ndarray,
    *partitions: np.ndarray,
) -> np.ndarray:
    lengths, count = [], 0
    for kind, partition in zip(node["row_partition_types"], partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            count = int(partition)
            continue
        if kind == "ROW_SPLITS":
            lengths.append(np.diff(partition))
        elif kind == "VALUE_ROWIDS":
            lengths.append(np.bincount(partition, minlength=count))
        else:
            raise NotImplementedError(f"Rows partitioned by {kind} are not supported.")
        count = lengths[-1].sum()
    sizes = [len(lengths[0]), *(x.max(initial=0) for x in lengths), *values.shape[1:]]
    sizes = np.where(shape < 0, sizes, shape).tolist()
    columns = _coordinates(lengths)
    inside = np.all([x < n for x, n in zip(columns, sizes, strict=False)], axis=0)
    inner = [slice(n) for n in map(min, sizes[len(columns) :], values.shape[1:])]
    dense = np.full(sizes, default, values.dtype)
    dense[(*(x[inside] for x in columns), *inner)] = values[(inside, *inner)]
    return dense
