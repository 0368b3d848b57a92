"""Reads one dataset, as far as the worker does not hold it already."""

from __future__ import annotations

import dataclasses
import math
import weakref
from typing import Any

import tensorflow as tf

from tff_xla_bridge._src import elements, errors
from tff_xla_bridge._src.caches import LRUCache
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import fingerprints, graphs, orders, recipes, tables
from tff_xla_bridge._src.data.graphs import Library, Specs
from tff_xla_bridge._src.data.recipes import Recipe

# How much of a source is read to keep it, when the pipeline may need only its start.
_SPECULATION_BYTES = 1 << 24
_UNSPLITTABLE = 1 << 16  # How many sources to remember that could not be read alone.


@dataclasses.dataclass(frozen=True, eq=False)
class UnreadSequence:
    """A sequence in an argument, or in the result of a local computation."""

    source: Any  # A `tf.data.Dataset`, a serialised one, or a `Table`.
    element: elements.Element

    def name(self, recipe: Recipe) -> str | None:
        """Returns the name under which the worker can store its rows, if it can."""
        # The same rows have their columns in another order under another type.
        key = recipe.rows.key()
        return key and f"{key}{self.element.order}"


@dataclasses.dataclass(frozen=True)
class Reading:
    """A sequence, as rows and how to make its elements of them. See `Recipe`."""

    name: str | None  # `None` if the rows are not to be stored.
    table: tables.Table | None  # `None` if the worker has it.
    batch: tuple[int, bool] | None = None
    picks: orders.Picks | None = None
    redraws: bool = False


class Reader:
    """Reads sequences for one worker. Its methods may run on several threads."""

    def __init__(self, stored: LRUCache[int], cache_bytes: int) -> None:
        self._stored = stored  # The length of each table that the worker has, by name.
        self._recipes = weakref.WeakKeyDictionary[tf.data.Dataset, Recipe]()
        self._sources = LRUCache[tables.Table](cache_bytes)
        self._unsplittable = LRUCache[bool](_UNSPLITTABLE)

    def recall(self, sequence: UnreadSequence) -> Reading | None:
        """Answers at once if that takes no TensorFlow, and so needs no thread."""
        source = sequence.source
        if isinstance(source, tables.Table):
            return Reading(None, source)
        recipe = None if isinstance(source, bytes) else self._recipes.get(source)
        if recipe is None or recipe.order:
            return None
        name = sequence.name(recipe)
        if name is None or self._stored.get(name) is None:
            return None
        return Reading(name, None, recipe.batch, None, recipe.redraws)

    def read(self, sequence: UnreadSequence, token: CancelToken) -> Reading:
        """Reads a `tf.data.Dataset`, or a serialised one."""
        dataset = sequence.source
        if isinstance(dataset, bytes):
            return self._read(sequence, graphs.parse(dataset), token)[0]
        recipe = self._recipes.get(dataset)
        if recipe and (found := self._find(recipe, sequence.name(recipe), token)):
            return found
        variant = tf.data.experimental.to_variant(dataset)
        try:
            with tf.device("CPU:0"):
                graph = graphs.parse(graphs.of_variant(variant).numpy())
        except (graphs.UnreadableError, tf.errors.OpError):
            if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
                raise errors.NeedsNativeError("a dataset is infinite") from None
            return Reading(None, tables.iterate(variant, sequence.element.specs, token))
        reading, recipe = self._read(sequence, graph, token)
        if not recipe.rows.reads_resources:  # Their values are part of the graph.
            self._recipes[dataset] = recipe
        return reading

    def _read(
        self, sequence: UnreadSequence, graph: graphs.Graph, token: CancelToken
    ) -> tuple[Reading, Recipe]:
        recipes.check_ends(graph.output)
        split, specs = recipes.split(graph), sequence.element.specs
        recipe = split.recipe
        name = sequence.name(recipe)  # Before reading, so a change meanwhile is seen.
        if found := self._find(recipe, name, token):
            return found, recipe
        digest = (split.keep or recipe.rows).digest
        if not self._unsplittable.get(digest):
            try:
                table = self._rows(split, graph.library, specs, token)
                return _reading(recipe, name, table, table.length, token), recipe
            except (tables.TooLargeError, graphs.UnreadableError):
                self._unsplittable.put(digest, True)
            except tf.errors.OpError:
                # The pipeline as it was written may never reach the faulty element.
                if not split.stops_early and not recipe.rows.repeatable:
                    raise
        # The split did not work, so the rows are the elements of the whole pipeline.
        whole = fingerprints.Fingerprinter(graph.library)(graph.output)
        recipe = Recipe(whole, redraws=recipe.redraws)
        name = sequence.name(recipe)
        if found := self._find(recipe, name, token):
            return found, recipe
        variant = graphs.load(graphs.serialize(graph.output, graph.library))
        table = tables.iterate(variant, specs, token)
        return Reading(name, table, redraws=recipe.redraws), recipe

    def _find(
        self, recipe: Recipe, name: str | None, token: CancelToken
    ) -> Reading | None:
        """Answers if the worker has the rows."""
        length = self._stored.get(name) if name else None
        return None if length is None else _reading(recipe, name, None, length, token)

    def _rows(
        self, split: recipes.Split, library: Library, specs: Specs, token: CancelToken
    ) -> tables.Table:
        limit = _SPECULATION_BYTES if split.stops_early else math.inf
        source = split.source
        if not split.stages:
            return tables.read(source, library, _specs(source), token, limit)
        if split.keep and (key := split.keep.key()):
            own, table = _specs(source), self._sources.get(key)
            if table is None:
                table = tables.read(source, library, own, token, limit)
                self._sources.put(key, table, table.nbytes)
            source = tables.to_node(table, own)
        return tables.read(orders.chained(source, split.stages), library, specs, token)


def _specs(node: graphs.Node) -> Specs:
    specs = graphs.specs_of(node)
    if not specs or any(spec.dtype in (tf.variant, tf.resource) for spec in specs):
        raise graphs.UnreadableError
    return specs


def _reading(
    recipe: Recipe,
    name: str | None,
    table: tables.Table | None,
    length: int,
    token: CancelToken,
) -> Reading:
    picks = recipe.order.picks(length, token) if recipe.order else None
    return Reading(name, table, recipe.batch, picks, recipe.redraws)
