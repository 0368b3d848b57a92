"""Ops that group the elements of a dataset, or take its batches apart."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tff_xla._src import effects, sequences
from tff_xla._src.tensorflow.datasets import compiled, dataset, streams
from tff_xla._src.tensorflow.datasets.dataset import Cardinality, Dataset, Stream
from tff_xla._src.tensorflow.graph import Node, raw_rule
from tff_xla._src.tensorflow.values import Tensor, tensors


def _batchers(
    source: Dataset, size: Tensor, drop: Tensor | None
) -> tuple[
    Callable[[sequences.Indexed], sequences.Indexed], Callable[[], Iterator[list[Any]]]
]:
    """Returns how to batch a sequence, and how to start a stream of chunks."""
    dataset.require(size, lambda n: n > 0, "The batch size must be greater than zero.")

    def settings() -> tuple[int, bool]:
        drops = drop is not None and bool(tensors.static(drop, "`drop_remainder`"))
        return tensors.integer(size, "the batch size"), drops

    return (
        lambda sequence: compiled.batch(sequence, *settings()),
        lambda: streams.chunks(source.stream(), *settings()),
    )


@raw_rule("BatchDataset", "BatchDatasetV2", "ParallelBatchDataset")
def _batch(node: Node, source: Dataset, size: Tensor, *rest: Tensor) -> Dataset:
    batcher, chunks = _batchers(source, size, rest[-1] if rest else None)
    return source.derive(
        lambda: batcher(source.indexed()),
        lambda: (list(map(streams.stack, chunk)) for chunk in chunks()),
    )


@raw_rule("PaddedBatchDataset", "PaddedBatchDatasetV2")
def _padded_batch(node: Node, source: Dataset, size: Tensor, *rest: Tensor) -> Dataset:
    count = len(rest) // 2
    shapes = [tensors.integers(x, "a padded shape") for x in rest[:count]]
    fillers = rest[count : 2 * count]
    batcher, chunks = _batchers(source, size, rest[-1] if len(rest) % 2 else None)
    return source.derive(
        lambda: compiled.padded_batch(source.indexed(), batcher, shapes, fillers),
        lambda: (list(map(streams.stack_padded, x, shapes, fillers)) for x in chunks()),
    )


@raw_rule("UnbatchDataset")
def _unbatch(node: Node, source: Dataset) -> Dataset:
    batches = source.repeatable()
    endless = source.cardinality is Cardinality.INFINITE
    return batches.derive(
        lambda: compiled.unbatch(batches.indexed()),
        lambda: (row for batch in batches.stream() for row in streams.slices(batch)),
        cardinality=Cardinality.INFINITE if endless else Cardinality.UNKNOWN,
    )


@raw_rule("RebatchDatasetV2")
def _rebatch(node: Node, source: Dataset, sizes: Tensor, drop: Tensor) -> Dataset:
    size, *others = tensors.integers(sizes, "the batch size")
    if any(other != size for other in others):
        raise NotImplementedError("A dataset cannot be rebatched to several sizes.")
    return _batch(node, _unbatch(node, source), np.array(size), drop)


@raw_rule("WindowDataset")
def _window(node: Node, source: Dataset, *settings: Tensor) -> Dataset:
    def stream() -> Stream:
        size, shift, stride, drop = (tensors.integer(x, "a window") for x in settings)
        effects.check(
            min(size, shift, stride) > 0, "A window's sizes must be positive."
        )
        for window in streams.windows(source.stream(), size, shift, stride, bool(drop)):
            columns = zip(*window, strict=True)
            yield [dataset.listed([[x] for x in column]) for column in columns]

    return source.derive(dataset.stepwise_only("windows"), stream)
