"""Tells from a graph whether two passes over a dataset may differ, or may be made."""

import functools

from tff_xla._src.frontends.tensorflow.datasets import dataset
from tff_xla._src.frontends.tensorflow.graph import Function, Node

_ITERATE = "DatasetToSingleElement", "MakeIterator", "ReduceDataset"
_CALL_ONCE = "Case", "If", "PartitionedCall"


def redraws(function: Function) -> bool:
    """Tells whether a dataset in it may give other elements in a second pass."""

    def draws(node: Node) -> bool:
        for switch in "reshuffle_each_iteration", "rerandomize_each_iteration":
            if switch in node:
                return bool(node[switch])
        inner = (op for name in node.callees for op in node.library[name].ops)
        return node.op.startswith("Shuffle") or any(map(dataset.is_random, inner))

    return any(draws(node) for node in function.walk() if _is_dataset_op(node))


def draws_once(function: Function) -> bool:
    """Tells whether it draws random numbers that are no part of a dataset."""
    return any(
        any(draws_once(node.library[name]) for name in node.callees)
        or (node.op not in node.library and dataset.is_random(node.op))
        for node in function.nodes.values()
        if not _is_dataset_op(node)
    )


def rereads(function: Function, given: int) -> bool:
    """Tells whether it may make more passes than the datasets that it is `given`."""
    many = given + 1  # A repeat, or a pass inside a loop, is enough alone.

    @functools.cache
    def count(function: Function) -> int:
        total = 0
        for node in function.nodes.values():
            once = node.op in node.library or node.op.endswith(_CALL_ONCE)
            inner = max((count(node.library[f]) for f in node.callees), default=0)
            total += inner * (1 if once else many) + (node.op in _ITERATE)
            total += many * ("RepeatDataset" in node.op)
        return total

    return count(function) > given


def _is_dataset_op(node: Node) -> bool:
    return "Dataset" in node.op and node.op not in node.library
