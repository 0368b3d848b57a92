"""Ops that group the elements of a dataset, or take its batches apart."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tff_xla._src import effects, sequences
from tff_xla._src.tensorflow.datasets import batching, compiled, dataset, streams
from tff_xla._src.tensorflow.datasets.dataset import Cardinality, Dataset
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


def _batchers(
    source: Dataset, size: Any, drop: Any
) -> tuple[Callable[[sequences.Indexed], Any], Callable[[], Iterator[Any]]]:
    """Returns how to batch a sequence, and how to start a stream of chunks."""
    dataset.require(size, lambda n: n > 0, "The batch size must be greater than zero.")

    def settings() -> tuple[int, bool]:
        drops = drop is not None and bool(tensors.static(drop, "`drop_remainder`"))
        return tensors.integer(size, "the batch size"), drops

    return (
        lambda sequence: batching.batch(sequence, *settings()),
        lambda: streams.chunks(source.stream(), *settings()),
    )


@_rule("BatchDataset", "BatchDatasetV2", "ParallelBatchDataset")
def _batch(node: graphs.Node, source: Dataset, size: Any, *rest: Any) -> Dataset:
    batcher, chunks = _batchers(source, size, rest[-1] if rest else None)
    return source.derive(
        lambda: batcher(source.indexed()),
        lambda: (list(map(streams.stack, chunk)) for chunk in chunks()),
    )


@_rule("PaddedBatchDataset", "PaddedBatchDatasetV2")
def _padded_batch(node: graphs.Node, source: Dataset, size: Any, *rest: Any) -> Dataset:
    count = len(rest) // 2
    shapes = [tensors.integers(x, "a padded shape") for x in rest[:count]]
    fillers = rest[count : 2 * count]
    batcher, chunks = _batchers(source, size, rest[-1] if len(rest) % 2 else None)
    return source.derive(
        lambda: batching.padded_batch(source.indexed(), batcher, shapes, fillers),
        lambda: (list(map(streams.stack_padded, x, shapes, fillers)) for x in chunks()),
    )


@_rule("UnbatchDataset")
def _unbatch(node: graphs.Node, source: Dataset) -> Dataset:
    batches = source.settled()
    endless = source.cardinality is Cardinality.INFINITE
    return batches.derive(
        lambda: compiled.unbatch(batches.indexed()),
        lambda: (row for batch in batches.stream() for row in streams.slices(batch)),
        cardinality=Cardinality.INFINITE if endless else Cardinality.UNKNOWN,
    )


@_rule("RebatchDatasetV2")
def _rebatch(node: graphs.Node, source: Dataset, sizes: Any, drop: Any) -> Dataset:
    size, *others = tensors.integers(sizes, "the batch size")
    if any(other != size for other in others):
        raise NotImplementedError("A dataset cannot be rebatched to several sizes.")
    return _batch(node, _unbatch(node, source), np.array(size), drop)


@_rule("WindowDataset")
def _window(node: graphs.Node, source: Dataset, *settings: Any) -> Dataset:
    def stream() -> streams.Stream:
        size, shift, stride, drop = map(int, settings)
        effects.check(
            min(size, shift, stride) > 0, "A window's sizes must be positive."
        )
        for window in streams.windows(source.stream(), size, shift, stride, bool(drop)):
            columns = zip(*window, strict=True)
            yield [dataset.listed([[x] for x in column]) for column in columns]

    return source.derive(dataset.stepwise_only("windows"), stream)
