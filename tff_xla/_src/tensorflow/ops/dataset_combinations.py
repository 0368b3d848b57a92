"""Ops that make one dataset of several."""

import functools
from collections.abc import Sequence
from typing import Any

from tff_xla._src.tensorflow.datasets import compiled, dataset, streams
from tff_xla._src.tensorflow.datasets.dataset import Cardinality, Dataset
from tff_xla._src.tensorflow.graph import graphs, op_registry

_rule = functools.partial(op_registry.rule, inputs="raw")


def _combined(
    sources: Sequence[Dataset], indexed: Any, stream: Any, cardinality: Cardinality
) -> Dataset:
    if any(source.cardinality is Cardinality.UNKNOWN for source in sources):
        cardinality = Cardinality.UNKNOWN
    return Dataset(
        indexed,
        stream,
        cardinality=cardinality,
        random=any(source.random for source in sources),
        volatile=any(source.volatile for source in sources),
    )


@_rule("ZipDataset")
def _zip(node: graphs.Node, *sources: Dataset) -> Dataset:
    def stream() -> streams.Stream:
        for elements in zip(*(source.stream() for source in sources), strict=False):
            yield [x for element in elements for x in element]

    # Two iterations of a shuffled dataset do not line up.
    rows = [object() if source.volatile else source.rows for source in sources]
    endless = all(source.cardinality is Cardinality.INFINITE for source in sources)
    return _combined(
        sources,
        lambda: compiled.zipped([source.indexed() for source in sources], rows),
        stream,
        Cardinality.INFINITE if endless else Cardinality.KNOWN,
    )


@_rule("ConcatenateDataset")
def _concatenate(node: graphs.Node, first: Dataset, second: Dataset) -> Dataset:
    endless = Cardinality.INFINITE in (first.cardinality, second.cardinality)
    return _combined(
        [first, second],
        lambda: compiled.concatenate(first.indexed(), second.indexed()),
        lambda: (x for source in (first, second) for x in source.stream()),
        Cardinality.INFINITE if endless else Cardinality.KNOWN,
    )


@_rule("DirectedInterleaveDataset", defaults={"stop_on_empty_dataset": False})
def _choose(node: graphs.Node, choices: Dataset, *sources: Dataset) -> Dataset:
    def stream() -> streams.Stream:
        started = [source.stream() for source in sources]
        stop_early = node["stop_on_empty_dataset"]
        return streams.directed(choices.stream(), started, stop_early)

    endless = all(x.cardinality is Cardinality.INFINITE for x in (choices, *sources))
    return Dataset(
        dataset.stepwise_only("a choice of datasets"),
        stream,
        cardinality=Cardinality.INFINITE if endless else Cardinality.UNKNOWN,
    )
