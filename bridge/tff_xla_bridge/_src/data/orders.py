"""Finds which rows make each element, by running a pipeline on the rows' numbers."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_xla_bridge._src import caches
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import graphs, ops, tables

Picks = list[np.ndarray]  # Runs of arrays of indices, one array for each element.

_seeded = caches.LRUCache[list[Picks]](1 << 25)  # In bytes.
_ENTRY_BYTES = 1 << 10  # About what the key of an order takes.
_CHUNK = 1 << 12
_NUMBERS = [tf.TensorSpec(None, tf.int64)]
_TYPES = {"output_types": [tf.int64], "output_shapes": [None]}


@dataclasses.dataclass(frozen=True)
class _Stage:
    """A dataset op. Running it eagerly takes a tenth of the time of loading a graph."""

    number: int  # Tells it from an equal stage that has a generator of its own.
    op: str
    settings: tuple[tuple[str, object], ...]  # Its constant inputs, and its switches.
    resources: tuple[tuple[str, str], ...]  # Its other inputs, and their ops.

    @classmethod
    def of(cls, node: graphs.Node, number: int) -> _Stage:
        definition, attrs = ops.definition(node.op), node.proto.attr
        names = [arg.name for arg in definition.input_arg]
        inputs = list(enumerate(zip(names, node.inputs)))[1:]
        settings = [
            (k, node.value(i).item()) for i, (k, x) in inputs if x.op == "Const"
        ]
        switches = [attr.name for attr in definition.attr if attr.type == "bool"]
        settings += [(name, attrs[name].b) for name in switches if name in attrs]
        resources = [(k, x.op) for _, (k, x) in inputs if x.op != "Const"]
        return cls(number, node.op, tuple(settings), tuple(resources))

    @property
    def is_repeatable(self) -> bool:
        settings = dict(self.settings)  # Two zeros stand for no seed.
        return self.op not in ops.SHUFFLES or bool(
            settings["seed"] or settings["seed2"]
        )

    def on(self, dataset: tf.Tensor) -> tf.Tensor:
        made = {name: getattr(tf.raw_ops, op)() for name, op in self.resources}
        run = getattr(tf.raw_ops, self.op)
        return run(input_dataset=dataset, **dict(self.settings), **made, **_TYPES)


@dataclasses.dataclass(frozen=True)
class Order:
    """The stages that only arrange rows: shuffles, repeats, batches and the like.

    TensorFlow itself runs them, so a seed gives the same order as on native.
    """

    # The stages of each pass over one dataset, since those that they share advance.
    passes: tuple[tuple[_Stage, ...], ...]
    index: int  # Which of them this is.

    @classmethod
    def of(cls, passes: Sequence[Sequence[graphs.Node]]) -> list[Order]:
        """Returns the order of each pass."""
        nodes = dict.fromkeys(itertools.chain(*passes))
        made = {node: _Stage.of(node, number) for number, node in enumerate(nodes)}
        stages = tuple(tuple(map(made.__getitem__, each)) for each in passes)
        return [cls(stages, index) for index in range(len(passes))]

    def picks(self, length: int, token: CancelToken) -> Picks:
        """Returns the order for `length` rows."""
        if (found := _seeded.get((self.passes, length))) is None:
            with tf.device("CPU:0"):
                rows = tf.raw_ops.RangeDataset(start=0, stop=length, step=1, **_TYPES)
                made: dict[_Stage, tf.Tensor] = {}
                found = [_read(rows, stages, made, token) for stages in self.passes]
            if all(stage.is_repeatable for stage in made):
                size = sum(map(tables.size_of, itertools.chain(*found)), _ENTRY_BYTES)
                _seeded.put((self.passes, length), found, size)
        return found[self.index]


def _read(
    dataset: tf.Tensor,
    stages: Sequence[_Stage],
    made: dict[_Stage, tf.Tensor],
    token: CancelToken,
) -> Picks:
    """Makes one pass. `made` has the datasets of the stages that earlier ones had."""
    for stage in stages:
        dataset = made[stage] = made[stage] if stage in made else stage.on(dataset)
    batches = any(stage.op in ops.BATCHES for stage in stages)
    if not batches:  # Each step of an iterator costs more than a number does.
        dataset = tf.raw_ops.BatchDatasetV2(
            input_dataset=dataset, batch_size=_CHUNK, drop_remainder=False, **_TYPES
        )
    dataset = tf.raw_ops.OptionsDataset(
        input_dataset=dataset, serialized_options=tables.PLAIN, **_TYPES
    )
    [runs] = tables.iterate(dataset, _NUMBERS, token).columns
    return runs if batches else [run.ravel() for run in runs]


def chained(source: graphs.Node, stages: Sequence[graphs.Node]) -> graphs.Node:
    """Returns the dataset that `stages` make of `source`."""
    for stage in stages:
        source = stage.on(source)
    return source
