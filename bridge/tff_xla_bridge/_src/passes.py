"""Tells whether a computation may go over one dataset more than once."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_xla_bridge._src import elements
from tff_xla_bridge._src.data import graphs, ops

_ITERATE = {"DatasetToSingleElement", "MakeIterator", "ReduceDataset"}
_REPEAT = {"RepeatDataset", "ShuffleAndRepeatDataset", "ShuffleAndRepeatDatasetV2"}
_CALL_ONCE = {
    "Case", "If", "PartitionedCall", "StatefulPartitionedCall", "StatelessCase",
    "StatelessIf",
}  # fmt: skip


def rereads(proto: Any) -> bool:
    """Looks at each leaf alone, since native opens a dataset anew for each."""
    return any(map(_rereads, _leaves(proto)))


def rereads_its_own(proto: Any) -> bool:
    """Tells whether one leaf may reread a random dataset that another one returns."""
    leaves = _leaves(proto)
    makers = [leaf for leaf in leaves if _returns_random_dataset(leaf)]
    return any(
        any(maker != leaf for maker in makers) and _rereads(leaf) for leaf in leaves
    )


def _leaves(proto: Any) -> list[Any]:
    if proto.HasField("tensorflow"):
        return [proto]
    return [leaf for child in _children(proto) for leaf in _leaves(child)]


def _graph(leaf: Any) -> Any:
    return tf.compat.v1.GraphDef.FromString(leaf.tensorflow.graph_def.value)


def _returns_random_dataset(leaf: Any) -> bool:
    results = elements.atom_types(tff.types.deserialize_type(leaf.type).result)
    return any(isinstance(t, tff.SequenceType) for t in results) and any(
        map(ops.draws, graphs.all_nodes(_graph(leaf)))
    )


def _rereads(proto: Any) -> bool:
    parameter = tff.types.deserialize_type(proto.type).parameter
    given = sum(isinstance(t, tff.SequenceType) for t in elements.atom_types(parameter))
    if not given:
        return False
    graph = _graph(proto)
    bodies = {f.signature.name: f.node_def for f in graph.library.function}

    @functools.cache
    def in_function(name: str) -> int:
        return count(bodies.get(name, ()))

    def count(nodes: Iterable[Any]) -> int:
        total = 0
        for node in nodes:
            inner = [in_function(name) for name in graphs.functions_of(node)]
            many = given + 1
            total += (node.op in _ITERATE) + (node.op in _REPEAT) * many
            total += max(inner, default=0) * (1 if node.op in _CALL_ONCE else many)
            total += in_function(node.op)
        return total

    return count(graph.node) > given


def _children(proto: Any) -> list[Any]:
    return (
        [
            getattr(proto, "lambda").result,
            proto.selection.source,
            proto.call.function,
            proto.call.argument,
            proto.block.result,
            *(local.value for local in proto.block.local),
            *(element.value for element in proto.struct.element),
        ]
        if proto.WhichOneof("computation")
        else []
    )
