"""Ops whose output has a size that depends on the values of their inputs."""

import math
from types import ModuleType

import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule, raw_rule
from tff_xla._src.frontends.tensorflow.interpreter import dynamic_length
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    data_movement,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import move
from tff_xla._src.passes import padding

_INDEX = {"out_idx": np.dtype(np.int32)}


@raw_rule("Where")
def _where(node: Node, x: Tensor, like: Tensor | None = None) -> Array | padding.Padded:
    if (known := tensors.known(x)) is None:
        count = None if like is None else like.shape[0]
        return dynamic_length.where(to_jax(x), count)
    return np.argwhere(known).astype(np.int64)


@raw_rule("Unique", outputs=("y", "idx"), defaults=_INDEX)
def _unique_of_vector(node: Node, x: Tensor) -> tuple[Array | padding.Padded, Array]:
    if x.ndim != 1 or tensors.known(x) is not None:
        return _unique(node, tensors.static(x, "the result"))
    values, ids = dynamic_length.unique(to_jax(x))
    return values, ids.astype(node["out_idx"])


@numpy_rule("UniqueV2", outputs=("y", "idx"), defaults=_INDEX)
def _unique(
    node: Node, x: np.ndarray, axes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    if axes is None or not axes.size:
        if x.ndim != 1:
            raise ValueError(f"Unique expects a vector, not the shape {x.shape}.")
        axes = np.array(0)
    rows = np.moveaxis(x, axes.item(), 0)
    keys = rows.reshape(len(rows), math.prod(rows.shape[1:])).tolist()
    # As Python's keys, like TensorFlow's, zeros are equal and NaNs are distinct.
    seen: dict[tuple[object, ...], int] = {}
    ids = [seen.setdefault(tuple(key), len(seen)) for key in keys]
    index = np.array(ids, node["out_idx"])
    return x.take(np.unique(index, return_index=True)[1], axes.item()), index


@numpy_rule(
    "UniqueWithCounts",
    "UniqueWithCountsV2",
    outputs=("y", "idx", "count"),
    defaults=_INDEX,
)
def _unique_with_counts(node: Node, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
    values, index = _unique(node, *inputs)
    return values, index, np.bincount(index).astype(index.dtype)


@numpy_rule("ListDiff", outputs=("out", "idx"), defaults=_INDEX)
def _list_diff(
    node: Node, x: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    unwanted = set(y.tolist())
    kept = [i for i, item in enumerate(x.tolist()) if item not in unwanted]
    index = np.array(kept, node["out_idx"])
    return x[index], index


@raw_rule("DynamicPartition")
def _dynamic_partition(node: Node, x: Tensor, partitions: Tensor) -> list[Tensor]:
    ids, count = tensors.static(partitions, "the partition"), node["num_partitions"]
    if np.any((ids < 0) | (ids >= count)):
        raise ValueError(f"A partition is not in [0, {count}).")
    shape = (ids.size, *x.shape[ids.ndim :])

    def part(rows: np.ndarray) -> Tensor:
        return move(lambda xp, x: x.reshape(shape)[rows], x)

    return [part(np.flatnonzero(ids == i)) for i in range(count)]


@raw_rule("DynamicStitch", "ParallelDynamicStitch")
def _dynamic_stitch(node: Node, *inputs: Tensor) -> Tensor:
    count = len(inputs) // 2
    indices = [tensors.static(x, "where rows go") for x in inputs[:count]]
    pieces = inputs[count:]
    row = pieces[0].shape[indices[0].ndim :]
    targets = np.concatenate([index.ravel() for index in indices])
    if np.any(targets < 0):
        raise ValueError(f"The index {targets.min()} is out of range.")
    # The last write wins. A row that is never written is a row of zeros, put first.
    sources = np.zeros(targets.max(initial=-1) + 1, np.int64)
    np.maximum.at(sources, targets, 1 + np.arange(len(targets)))
    lengths = [1, *(index.size for index in indices)]

    def stitch(xp: ModuleType, *arrays: Array) -> Array:
        rows = [x.reshape((n, *row)) for x, n in zip(arrays, lengths, strict=True)]
        return xp.concatenate(rows)[sources]

    return move(stitch, data_movement.zeros(row, pieces[0].dtype), *pieces)
