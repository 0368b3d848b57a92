"""Ops that select, repeat, shuffle, batch or unbatch the elements of a dataset."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tff_xla._src.base import compat, errors
from tff_xla._src.frontends.tensorflow.datasets import (
    compiled,
    dataset,
    shuffling,
    streams,
)
from tff_xla._src.frontends.tensorflow.datasets.dataset import (
    Cardinality,
    Dataset,
    Stream,
)
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule
from tff_xla._src.frontends.tensorflow.values import Handle, Tensor, tensors, to_jax
from tff_xla._src.passes import effects
from tff_xla._src.values import sequences

_MAX_EPOCHS = 128  # Of a dataset that must be traced anew for each.


def _count(x: Tensor) -> int:
    """Reads a setting stepwise, where every tensor is known."""
    return tensors.integer(x, "a count")


@raw_rule(
    "AssertNextDataset",
    "DatasetFromGraph",
    "DatasetToGraph",
    "DatasetToGraphV2",
    "FinalizeDataset",
    "MaxIntraOpParallelismDataset",
    "ModelDataset",
    "NonSerializableDataset",
    "OptimizeDataset",
    "OptimizeDatasetV2",
    "OptionsDataset",
    "PrefetchDataset",
    "PrivateThreadPoolDataset",
    "RewriteDataset",
    "UnwrapDatasetVariant",
    "WrapDatasetVariant",
)
def _unchanged(node: Node, source: object, *_: object) -> Dataset:
    if not isinstance(source, Dataset):
        raise NotImplementedError("A dataset cannot be read from a string.")
    return source


@raw_rule("DummyIterationCounter", "DummyMemoryCache", "DummySeedGenerator")
def _dummy(node: Node) -> Handle:
    return Handle()


@raw_rule("CacheDataset", "CacheDatasetV2")
def _cache(node: Node, source: Dataset, filename: Tensor, *_: Handle) -> Dataset:
    if tensors.static(filename, "the name of a file").item():
        raise NotImplementedError("A dataset cannot be cached in a file.")
    if not (source.random or source.volatile):
        return source
    frozen: Any = source.repeatable().indexed() if compat.is_tracing() else None
    elements = functools.cache(lambda: list(source.stream()))
    return source.derive(
        lambda: frozen, lambda: iter(elements()), random=False, volatile=False
    )


@raw_rule("AssertCardinalityDataset")
def _assert_cardinality(node: Node, source: Dataset, count: Tensor) -> Dataset:
    if tensors.same(count, np.array(Cardinality.INFINITE.value)):
        return dataclasses.replace(source, cardinality=Cardinality.INFINITE)
    message = "The dataset does not have the asserted cardinality."

    def indexed() -> sequences.Indexed:
        sequence = source.indexed()
        dataset.require(count, lambda n: n == sequence.length, message)
        return sequence

    def stream() -> Stream:
        elements = list(itertools.islice(source.stream(), _count(count) + 1))
        effects.check(len(elements) == _count(count), message)
        return iter(elements)

    return source.derive(indexed, stream, cardinality=Cardinality.KNOWN)


@raw_rule("TakeDataset")
def _take(node: Node, source: Dataset, count: Tensor) -> Dataset:
    known = tensors.known(count)
    if known is not None and known < 0:
        return source
    n = to_jax(count) if known is None else int(known)
    infinite = source.cardinality is Cardinality.INFINITE
    return source.derive(
        lambda: source.indexed().take(n),
        lambda: itertools.islice(source.stream(), _count(count)),
        cardinality=Cardinality.KNOWN if infinite else source.cardinality,
        rows=source.rows,
    )


@raw_rule("SkipDataset")
def _skip(node: Node, source: Dataset, count: Tensor) -> Dataset:
    def stream() -> Stream:
        n = _count(count)  # A negative count skips everything.
        return itertools.islice(source.stream(), *([0] if n < 0 else [n, None]))

    return source.derive(lambda: compiled.skip(source.indexed(), count), stream)


@raw_rule("ShardDataset")
def _shard(node: Node, source: Dataset, shards: Tensor, index: Tensor) -> Dataset:
    count = tensors.concrete(shards)
    dataset.require(index, lambda i: (i >= 0) & (i < count), "There is no such shard.")
    return source.derive(
        lambda: compiled.stride(source.indexed(), shards, index),
        lambda: itertools.islice(source.stream(), _count(index), None, _count(shards)),
    )


@raw_rule("RepeatDataset")
def _repeat(node: Node, source: Dataset, count: Tensor) -> Dataset:
    known = tensors.known(count)

    def indexed() -> sequences.Indexed:
        if not source.volatile or known in (0, 1):
            return compiled.repeat(source.indexed(), count)
        if known is None or not 0 < known <= _MAX_EPOCHS:
            raise errors.NotCompilableError(
                f"it reshuffles a dataset that it may repeat over {_MAX_EPOCHS} times"
            )
        return compiled.epochs([source.indexed() for _ in range(int(known))])

    endless = known is not None and known < 0
    return source.derive(
        indexed,
        lambda: streams.repeat(source.stream, _count(count)),
        cardinality=Cardinality.INFINITE if endless else source.cardinality,
    )


@raw_rule(
    "ShuffleDataset", "ShuffleDatasetV3", defaults={"reshuffle_each_iteration": True}
)
def _shuffle(node: Node, source: Dataset, size: Tensor, *seeds: Tensor) -> Dataset:
    whole = Cardinality.UNKNOWN.value
    dataset.require(
        size, lambda n: (n > 0) | (n == whole), "The buffer size must be positive."
    )
    reshuffle, shared = node["reshuffle_each_iteration"], len(seeds) > 2
    return shuffling.shuffle(source, size, seeds[0], seeds[1], reshuffle, shared)


@raw_rule("ShuffleAndRepeatDataset", defaults={"reshuffle_each_iteration": True})
def _shuffle_and_repeat(node: Node, *inputs: Any) -> Dataset:
    return _repeat(node, _shuffle(node, *inputs[:4]), inputs[4])


@raw_rule("UniqueDataset")
def _unique(node: Node, source: Dataset) -> Dataset:
    return source.derive(
        dataset.stepwise_only("unique elements"),
        lambda: streams.unique(source.stream()),
        cardinality=Cardinality.UNKNOWN,
    )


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
