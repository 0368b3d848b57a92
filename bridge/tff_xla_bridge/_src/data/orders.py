"""Finds which rows make each element, by running a pipeline on the rows' numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_xla_bridge._src import caches
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import fingerprints, graphs, ops, tables

Picks = list[np.ndarray]  # Runs of arrays of indices, one array for each element.

_NO_FUNCTIONS = graphs.Library()
_seeded = caches.LRUCache[Picks](1 << 25)  # In bytes.


@dataclasses.dataclass(frozen=True)
class Order:
    """The stages that only arrange rows: shuffles, repeats, batches and the like.

    TensorFlow itself runs them, so a seed gives the same order as on native.
    """

    stages: tuple[graphs.Node, ...]
    key: str | None  # `None` if it is another order each time.

    @classmethod
    def of(cls, stages: Sequence[graphs.Node]) -> Order:
        copies = tuple(_detached(stage.on(_numbers(0))) for stage in stages)
        chain = chained(_numbers(0), copies)
        return cls(copies, fingerprints.Fingerprinter(_NO_FUNCTIONS)(chain).key())

    def picks(self, length: int, token: CancelToken) -> Picks:
        """Returns the order for `length` rows."""
        if self.key and (known := _seeded.get((self.key, length))) is not None:
            return known
        batches = any(stage.op in ops.BATCHES for stage in self.stages)
        specs = [tf.TensorSpec(None if batches else [], tf.int64)]
        table = tables.read(chained(_numbers(length), self.stages), None, specs, token)
        if self.key:
            _seeded.put((self.key, length), table.columns[0], table.nbytes)
        return table.columns[0]


def chained(source: graphs.Node, stages: Sequence[graphs.Node]) -> graphs.Node:
    """Returns the dataset that `stages` make of `source`."""
    for stage in stages:
        source = stage.on(source)
    return source


def _numbers(length: int) -> graphs.Node:
    bounds = [graphs.constant(np.int64(n)) for n in (0, length, 1)]
    return graphs.transformation("RangeDataset", bounds, [tf.TensorSpec([], tf.int64)])


def _detached(node: graphs.Node) -> graphs.Node:
    """Copies a node, whose proto would keep the whole graph and its data alive."""
    proto = graphs.NodeDef()
    proto.CopyFrom(node.proto)
    return graphs.Node(proto, tuple(map(_detached, node.inputs)))
