"""Splits a pipeline into rows that can be kept, and what is done to them each time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from tff_xla_bridge._src.data import fingerprints, graphs, ops, orders


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Which rows a sequence is made of, and how the worker arranges them.

    It holds no data, so it is cheap to remember for each dataset.
    """

    rows: fingerprints.Fingerprint
    batch: tuple[int, bool] | None = None  # The size, and whether to drop a short one.
    order: orders.Order | None = None
    redraws: bool = False  # Whether a second pass may give other elements.


@dataclasses.dataclass(frozen=True)
class Split:
    """The rows of a recipe are `source`, followed by `stages`."""

    recipe: Recipe
    source: graphs.Node
    stages: list[graphs.Node]
    # Set if the source is worth keeping here, to run the stages on it again.
    keep: fingerprints.Fingerprint | None = None
    stops_early: bool = False  # Whether the pipeline may not read all of the source.
    arranging: Sequence[graphs.Node] = ()  # The stages of the recipe's order.


def split(graph: graphs.Graph) -> Split:
    """Returns the split that leaves least to read, and to send, next time."""
    fingerprint = fingerprints.Fingerprinter(graph.library)
    source, stages = _unchain(graph.output)
    anew = redraws(graph)
    # The source takes in each stage whose elements are the same in every pass.
    while stages and stages[0].op != "RepeatDataset":
        if not _is_constant(fingerprint(stages[0])) or _only_batches(stages):
            break
        source, stages = stages[0], stages[1:]
    stages = [stage for stage in stages if stage.op not in ops.TRANSPARENT]
    if _only_batches(stages):
        batch = _batch(stages[0]) if stages else None
        return Split(Recipe(fingerprint(source), batch, None, anew), source, [])
    stops = any(stage.op in ops.STOPS for stage in stages)
    # A pure map gives the same elements before a shuffle as after it.
    maps = [stage for stage in _before_batch(stages) if stage.op in ops.MAPS]
    rest = [stage for stage in stages if stage not in maps]
    rows = orders.chained(source, maps)
    if all(map(_only_arranges, rest)) and _is_constant(fingerprint(rows)):
        recipe = Recipe(fingerprint(rows), None, orders.Order.of([rest])[0], anew)
        return Split(recipe, rows, [], None, stops, rest)
    # The stages must run again in each call. Only the source can be kept, and here.
    worth = _is_constant(fingerprint(source)) and source.op != "TensorSliceDataset"
    recipe = Recipe(fingerprint(graph.output), None, None, anew)
    return Split(recipe, source, stages, fingerprint(source) if worth else None, stops)


def in_turn(passes: Sequence[graphs.Graph]) -> list[Split] | None:
    """Splits the passes over one dataset, if they all only arrange the same rows."""
    splits = list(map(split, passes))
    if not all(
        x.arranging and x.arranging[0] is splits[0].arranging[0] for x in splits
    ):
        return None
    found = orders.Order.of([x.arranging for x in splits])
    return [
        dataclasses.replace(x, recipe=dataclasses.replace(x.recipe, order=order))
        for x, order in zip(splits, found)
    ]


def is_endless(output: graphs.Node) -> bool:
    """Tells whether the dataset repeats for ever."""
    endless: set[graphs.Node] = set()
    for node in graphs.ancestors(output):
        inputs = [source in endless for source in node.inputs]
        if node.op == "ZipDataset":
            forever = all(inputs)
        elif node.op == "DirectedInterleaveDataset":  # Its first input picks the next.
            stops = node.proto.attr["stop_on_empty_dataset"].b
            forever = inputs[0] and (all if stops else any)(inputs[1:])
        else:
            goes_on = any(inputs) and node.op not in ops.STOPS
            forever = _starts_endless(node) or goes_on
        if forever:
            endless.add(node)
    return output in endless


def depends_on_rewrites(graph: graphs.Graph) -> bool:
    """Tells whether only TensorFlow's own rewrites of it give native's seeded order.

    They fuse a shuffle with a repeat, which changes what a later repeat gets.
    """
    repeats = sum(node.op == "RepeatDataset" for node in graphs.ancestors(graph.output))
    return repeats > 1 and has_seeds(graph)


def has_seeds(graph: graphs.Graph) -> bool:
    """Tells whether it draws anew in each pass, in a way that a seed has fixed."""
    for node in graphs.ancestors(graph.output):
        if ops.draws(node.proto):
            first = 0 if node.op.startswith("RandomDataset") else 2
            if node.value(first) or node.value(first + 1):  # Two zeros are no seed.
                return True
    return False


def _starts_endless(node: graphs.Node) -> bool:
    if node.op == "RepeatDataset":
        return bool(node.value(1) < 0)
    return node.op.startswith("RandomDataset")


def _unchain(output: graphs.Node) -> tuple[graphs.Node, list[graphs.Node]]:
    stages = []
    while output.op in ops.UNARY:
        stages.append(output)
        output = output.inputs[0]
    return output, stages[::-1]


def _is_constant(fingerprint: fingerprints.Fingerprint) -> bool:
    """Tells whether every pass over the dataset gives the same elements."""
    return fingerprint.repeatable and not fingerprint.shuffles


def redraws(graph: graphs.Graph) -> bool:
    """Tells whether a second pass may give other elements."""
    nodes = [node.proto for node in graphs.ancestors(graph.output)]
    nodes += [node for f in graph.library.function for node in f.node_def]
    return any(map(ops.draws, nodes))


def _only_batches(stages: list[graphs.Node]) -> bool:
    real = [stage.op for stage in stages if stage.op not in ops.TRANSPARENT]
    return not real or (len(real) == 1 and real[0] in ops.BATCHES)


def _batch(node: graphs.Node) -> tuple[int, bool]:
    return int(node.value(1)), bool(node.value(len(node.inputs) - 1))


def _before_batch(stages: list[graphs.Node]) -> list[graphs.Node]:
    batches = (i for i, stage in enumerate(stages) if stage.op in ops.BATCHES)
    return stages[: next(batches, len(stages))]


def _only_arranges(stage: graphs.Node) -> bool:
    if stage.op.startswith("CacheDataset"):
        return not stage.value(1).item()  # A file would get the rows' numbers.
    return stage.op in ops.PICKS or stage.op in ops.BATCHES
