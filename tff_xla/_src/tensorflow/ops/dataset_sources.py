"""Ops that make a dataset of tensors or numbers."""

import functools
from typing import Any

import numpy as np

from tff_xla._src import sequences
from tff_xla._src.tensorflow.datasets import compiled, dataset, shuffling, streams
from tff_xla._src.tensorflow.datasets.dataset import Cardinality, Dataset
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import tensors

_rule = functools.partial(op_registry.rule, inputs="raw")


@_rule("RangeDataset")
def _range(node: graphs.Node, start: Any, stop: Any, step: Any) -> Dataset:
    [dtype] = node["output_types"]
    dataset.require(step, lambda n: n != 0, "The step of a range must not be zero.")
    endless = tensors.same(stop, np.array(np.iinfo(np.int64).max))
    return Dataset(
        lambda: compiled.integers(start, stop, step, dtype),
        lambda: (
            [np.array(i).astype(dtype)] for i in range(*map(int, (start, stop, step)))
        ),
        cardinality=Cardinality.INFINITE if endless else Cardinality.KNOWN,
    )


@_rule("TensorDataset")
def _one(node: graphs.Node, *components: Any) -> Dataset:
    return Dataset(
        lambda: sequences.Indexed(1, 1, lambda _: dataset.arrays(components)),
        lambda: iter([components]),
    )


@_rule("TensorSliceDataset")
def _slices(node: graphs.Node, *components: Any) -> Dataset:
    return Dataset(
        lambda: compiled.slices(components), lambda: streams.slices(components)
    )


@_rule("RandomDataset", "RandomDatasetV2")
def _random(node: graphs.Node, seed: Any, seed2: Any, *_: Any) -> Dataset:
    redraw = "rerandomize_each_iteration"
    return shuffling.numbers(seed, seed2, redraw in node and node[redraw])
