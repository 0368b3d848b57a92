"""Ops that make a dataset of tensors, of numbers, or of several other datasets."""

from collections.abc import Sequence

import numpy as np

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
from tff_xla._src.frontends.tensorflow.values import Handle, Tensor, tensors
from tff_xla._src.values import sequences


@raw_rule("RangeDataset")
def _range(node: Node, start: Tensor, stop: Tensor, step: Tensor) -> Dataset:
    [dtype] = node["output_types"]
    dataset.require(step, lambda n: n != 0, "The step of a range must not be zero.")
    endless = tensors.same(stop, np.array(np.iinfo(np.int64).max))

    def stream() -> Stream:
        numbers = range(*(tensors.integer(x, "a range") for x in (start, stop, step)))
        return ([np.array(i).astype(dtype)] for i in numbers)

    return Dataset(
        lambda: compiled.integers(start, stop, step, dtype),
        stream,
        cardinality=Cardinality.INFINITE if endless else Cardinality.KNOWN,
    )


@raw_rule("TensorDataset")
def _one(node: Node, *components: object) -> Dataset:
    return Dataset(
        lambda: sequences.Indexed(1, 1, lambda _: dataset.arrays(components)),
        lambda: iter([components]),
    )


@raw_rule("TensorSliceDataset")
def _slices(node: Node, *components: Tensor) -> Dataset:
    return Dataset(
        lambda: compiled.slices(components), lambda: streams.slices(components)
    )


@raw_rule("RandomDataset", "RandomDatasetV2")
def _random(node: Node, seed: Tensor, seed2: Tensor, *_: Handle) -> Dataset:
    redraw = "rerandomize_each_iteration"
    return shuffling.numbers(seed, seed2, redraw in node and node[redraw])


def _combined(
    sources: Sequence[Dataset],
    indexed: dataset.MakeIndexed,
    stream: dataset.MakeStream,
    cardinality: Cardinality,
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


@raw_rule("ZipDataset")
def _zip(node: Node, *sources: Dataset) -> Dataset:
    def stream() -> Stream:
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


@raw_rule("ConcatenateDataset")
def _concatenate(node: Node, first: Dataset, second: Dataset) -> Dataset:
    endless = Cardinality.INFINITE in (first.cardinality, second.cardinality)
    return _combined(
        [first, second],
        lambda: compiled.concatenate(first.indexed(), second.indexed()),
        lambda: (x for source in (first, second) for x in source.stream()),
        Cardinality.INFINITE if endless else Cardinality.KNOWN,
    )


@raw_rule("DirectedInterleaveDataset", defaults={"stop_on_empty_dataset": False})
def _choose(node: Node, choices: Dataset, *sources: Dataset) -> Dataset:
    def stream() -> Stream:
        started = [source.stream() for source in sources]
        stop_early = node["stop_on_empty_dataset"]
        return streams.directed(choices.stream(), started, stop_early)

    endless = all(x.cardinality is Cardinality.INFINITE for x in (choices, *sources))
    return Dataset(
        dataset.stepwise_only("a choice of datasets"),
        stream,
        cardinality=Cardinality.INFINITE if endless else Cardinality.UNKNOWN,
    )
