"""A sequence that has yet to be read, in each of the forms that it can have."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tff_xla_bridge._src import elements
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import fingerprints, graphs, ops, recipes, tables

# No rewrite drops them, so a shuffle before them is not next to what follows.
_NEVER_FUSED = ops.BATCHES | {"PaddedBatchDatasetV2", "TensorSliceDataset"}


@dataclasses.dataclass(frozen=True, eq=False)
class UnreadSequence:
    """A sequence in an argument, or in the result of a local computation."""

    source: Any  # A `tf.data.Dataset`, a serialised one, a `Table` or a `Pass`.
    element: elements.Element

    def graph(self) -> graphs.Graph:
        """Returns its pipeline, or raises `UnreadableError`."""
        source = self.source
        if isinstance(source, Pass):
            return source.copy.pipelines[source.index]
        if isinstance(source, tables.Table):
            node = tables.to_node(source, self.element.specs)
            return graphs.Graph(node, graphs.Library())
        try:
            return graphs.parse(self.serialized())
        except tf.errors.OpError as error:
            raise graphs.UnreadableError from error

    def serialized(self) -> bytes:
        """Returns the graph of a dataset as TensorFlow writes it."""
        if isinstance(self.source, bytes):
            return self.source
        with tf.device("CPU:0"):
            variant = tf.data.experimental.to_variant(self.source)
            return graphs.of_variant(variant).numpy()

    def identity(self) -> tuple[tf.data.Dataset | None, Hashable]:
        """Returns the user's dataset that it comes from, if any, and its pass."""
        source, which = self.source, None
        if isinstance(source, Pass):
            which = source.copy.passes, source.index
            source = source.copy.origin.source
        return source if isinstance(source, tf.data.Dataset) else None, which


@dataclasses.dataclass(frozen=True, eq=False)
class Passes:
    """The pipelines through which a local computation reads one dataset, in order."""

    owner: str  # The key of that local computation.
    source: graphs.Node  # Stands for the dataset.
    outputs: list[graphs.Node]
    types: list[elements.Element]  # Of each output's elements.
    library: graphs.Library

    def of(self, sequence: UnreadSequence) -> list[UnreadSequence]:
        """Returns a sequence for each pass over one client's dataset."""
        copy = Copy(sequence, self)
        return [UnreadSequence(Pass(copy, i), e) for i, e in enumerate(self.types)]


@dataclasses.dataclass(eq=False)
class Copy:
    """One copy of a dataset, as native makes one for each local computation."""

    origin: UnreadSequence
    passes: Passes
    _tables: list[tables.Table] | None = None

    @functools.cached_property
    def pipelines(self) -> list[graphs.Graph]:
        graph, library = self.origin.graph(), graphs.Library()
        library.function.extend(
            [*graph.library.function, *self.passes.library.function]
        )
        outputs = graphs.replace(self.passes.outputs, self.passes.source, graph.output)
        return [graphs.Graph(output, library) for output in outputs]

    @functools.cached_property
    def fingerprint(self) -> fingerprints.Fingerprint:
        """That of all the passes together."""
        return fingerprints.Fingerprinter(self.pipelines[0].library)(self._zipped())

    @functools.cached_property
    def splits(self) -> list[recipes.Split] | None:
        """Those of the passes, if they differ only in how they arrange some rows."""
        whole, library = _as_rewritten(self._zipped()), self.pipelines[0].library
        if whole is None:
            return None
        return recipes.in_turn([graphs.Graph(node, library) for node in whole.inputs])

    def _zipped(self) -> graphs.Node:
        specs = [spec for element in self.passes.types for spec in element.specs]
        node = graphs.transformation(
            "ZipDataset", [g.output for g in self.pipelines], specs
        )
        node.proto.attr["N"].i = len(self.pipelines)
        return node

    def in_turn(self, token: CancelToken) -> list[tables.Table]:
        """Reads the passes so that seeded shuffles advance from one to the next."""
        if self._tables is None:
            whole = self._zipped()
            rewritten = _as_rewritten(whole)
            # The generators of seeds live as long as this dataset does.
            library = self.pipelines[0].library
            owner = graphs.load(graphs.serialize(rewritten or whole, library))
            live = graphs.parse(graphs.of_variant(owner).numpy(), afresh=False)

            def read(node: graphs.Node, specs: graphs.Specs) -> tables.Table:
                if rewritten:
                    return tables.read(node, live.library, specs, token)
                variant = graphs.load(graphs.serialize(node, live.library))
                return tables.iterate(variant, specs, token)

            specs = [element.specs for element in self.passes.types]
            self._tables = list(map(read, live.output.inputs, specs))
        return self._tables


def _as_rewritten(output: graphs.Node) -> graphs.Node | None:
    """Returns a pipeline that needs none of TensorFlow's slow rewrites, if it is easy.

    Two of them change how far a shuffle advances. One drops `repeat(1)`. The other
    fuses a shuffle with a repeat, and is left to TensorFlow, as are the user's options.
    """
    made: dict[graphs.Node, graphs.Node] = {}
    for node in graphs.ancestors(output):
        inputs = tuple(made[source] for source in node.inputs)
        made[node] = graphs.Node(node.proto, inputs, tuple(made[x] for x in node.after))
        if node.op == "RepeatDataset" and node.value(1) == 1:
            made[node] = inputs[0]
        elif node.op == "OptionsDataset" or (
            node.op == "RepeatDataset" and inputs[0].op not in _NEVER_FUSED
        ):
            return None
    return made[output]


@dataclasses.dataclass(frozen=True)
class Pass:
    """One of a local computation's passes over a dataset."""

    copy: Copy
    index: int
