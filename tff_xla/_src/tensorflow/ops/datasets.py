"""Ops that pass on, select, repeat or shuffle the elements of a dataset."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from tff_xla._src import compat, effects, errors, sequences
from tff_xla._src.tensorflow.datasets import compiled, dataset, shuffling, streams
from tff_xla._src.tensorflow.datasets.dataset import Cardinality, Dataset
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import resources, tensors

_rule = functools.partial(op_registry.rule, inputs="raw")
_MAX_EPOCHS = 128  # Of a dataset that must be traced anew for each.


@_rule(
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
def _unchanged(node: graphs.Node, source: Any, *_: Any) -> Dataset:
    if not isinstance(source, Dataset):
        raise NotImplementedError("A dataset cannot be read from a string.")
    return source


@_rule("DummyIterationCounter", "DummyMemoryCache", "DummySeedGenerator")
def _dummy(node: graphs.Node) -> resources.Handle:
    return resources.Handle()


@_rule("CacheDataset", "CacheDatasetV2")
def _cache(node: graphs.Node, source: Dataset, filename: Any, *_: Any) -> Dataset:
    if tensors.static(filename, "the name of a file").item():
        raise NotImplementedError("A dataset cannot be cached in a file.")
    if not (source.random or source.volatile):
        return source
    frozen = source.settled().indexed() if compat.is_tracing() else None
    elements = functools.cache(lambda: list(source.stream()))
    return source.derive(
        lambda: frozen, lambda: iter(elements()), random=False, volatile=False
    )


@_rule("AssertCardinalityDataset")
def _assert_cardinality(node: graphs.Node, source: Dataset, count: Any) -> Dataset:
    if tensors.same(count, np.array(Cardinality.INFINITE.value)):
        return dataclasses.replace(source, cardinality=Cardinality.INFINITE)
    message = "The dataset does not have the asserted cardinality."

    def indexed() -> sequences.Indexed:
        sequence = source.indexed()
        dataset.require(count, lambda n: n == sequence.length, message)
        return sequence

    def stream() -> streams.Stream:
        elements = list(itertools.islice(source.stream(), int(count) + 1))
        effects.check(len(elements) == int(count), message)
        return iter(elements)

    return source.derive(indexed, stream, cardinality=Cardinality.KNOWN)


@_rule("TakeDataset")
def _take(node: graphs.Node, source: Dataset, count: Any) -> Dataset:
    known = tensors.known(count)
    if known is not None and known < 0:
        return source
    n = tensors.to_jax(count) if known is None else int(known)
    infinite = source.cardinality is Cardinality.INFINITE
    return source.derive(
        lambda: source.indexed().take(n),
        lambda: itertools.islice(source.stream(), int(count)),
        cardinality=Cardinality.KNOWN if infinite else source.cardinality,
        rows=source.rows,
    )


@_rule("SkipDataset")
def _skip(node: graphs.Node, source: Dataset, count: Any) -> Dataset:
    return source.derive(
        lambda: compiled.skip(source.indexed(), count),
        lambda: itertools.islice(
            source.stream(), *([0] if count < 0 else [int(count), None])
        ),
    )


@_rule("ShardDataset")
def _shard(node: graphs.Node, source: Dataset, shards: Any, index: Any) -> Dataset:
    count = tensors.concrete(shards)
    dataset.require(index, lambda i: (i >= 0) & (i < count), "There is no such shard.")
    return source.derive(
        lambda: compiled.stride(source.indexed(), shards, index),
        lambda: itertools.islice(source.stream(), int(index), None, int(shards)),
    )


@_rule("RepeatDataset")
def _repeat(node: graphs.Node, source: Dataset, count: Any) -> Dataset:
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
        lambda: streams.repeat(source.stream, int(count)),
        cardinality=Cardinality.INFINITE if endless else source.cardinality,
    )


@_rule(
    "ShuffleDataset", "ShuffleDatasetV3", defaults={"reshuffle_each_iteration": True}
)
def _shuffle(node: graphs.Node, source: Dataset, size: Any, *seeds: Any) -> Dataset:
    whole = Cardinality.UNKNOWN.value
    dataset.require(
        size, lambda n: (n > 0) | (n == whole), "The buffer size must be positive."
    )
    reshuffle = node["reshuffle_each_iteration"]
    return shuffling.shuffle(source, size, seeds[0], seeds[1], reshuffle)


@_rule("ShuffleAndRepeatDataset", defaults={"reshuffle_each_iteration": True})
def _shuffle_and_repeat(node: graphs.Node, *inputs: Any) -> Dataset:
    return _repeat(node, _shuffle(node, *inputs[:4]), inputs[4])


@_rule("UniqueDataset")
def _unique(node: graphs.Node, source: Dataset) -> Dataset:
    return source.derive(
        dataset.stepwise_only("unique elements"),
        lambda: streams.unique(source.stream()),
        cardinality=Cardinality.UNKNOWN,
    )
