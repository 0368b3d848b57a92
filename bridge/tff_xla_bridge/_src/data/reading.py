"""Reads one dataset, as far as the worker does not hold it already."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tff_xla_bridge._src import caches, errors, waiting
from tff_xla_bridge._src.data import fingerprints, graphs, orders, recipes, tables

# How much of a source is read to keep it, when the pipeline may need only its start.
_SPECULATION_BYTES = 1 << 24
_UNSPLITTABLE = 1 << 16

Specs = Sequence[tf.TensorSpec]
Held = Callable[[str], Any]  # Returns the length of a table that the worker has.


@dataclasses.dataclass(frozen=True)
class Reading:
    """A sequence, as rows and how to make its elements of them."""

    key: str | None
    table: tables.Table | None  # `None` if the worker has it.
    batch: tuple[int, bool] | None = None
    picks: orders.Picks | None = None
    redraws: bool = False


class Reader:
    """Its methods may run on several threads."""

    def __init__(self, cache_bytes: int) -> None:
        self._recipes: weakref.WeakKeyDictionary[Any, recipes.Recipe]
        self._recipes = weakref.WeakKeyDictionary()
        self._sources = caches.Recent[tables.Table](cache_bytes)
        self._unsplittable = caches.Recent[bool](_UNSPLITTABLE)

    def recall(self, dataset: Any, held: Held) -> Reading | None:
        """Answers without TensorFlow for a dataset object that was read before."""
        recipe = self._recipes.get(dataset)
        if recipe is None or recipe.order:
            return None
        key = recipe.rows.key()
        if key is None or held(key) is None:
            return None
        return Reading(key, None, recipe.batch, None, recipe.redraws)

    def read(
        self, dataset: Any, specs: Specs, held: Held, patience: waiting.Patience
    ) -> Reading:
        """Reads a `tf.data.Dataset`, or a serialised one."""
        if isinstance(dataset, bytes):
            return self._read(graphs.parse(dataset), specs, held, patience)[0]
        recipe = self._recipes.get(dataset)
        if recipe and (key := recipe.rows.key()) and (length := held(key)) is not None:
            return _serve(recipe, key, None, length, patience)
        variant = tf.data.experimental.to_variant(dataset)
        try:
            with tf.device("CPU:0"):
                graph = graphs.parse(graphs.of_variant(variant).numpy())
        except (graphs.UnreadableError, tf.errors.OpError):
            if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
                raise errors.NeedsNativeError("a dataset is infinite") from None
            return Reading(None, tables.iterate(variant, specs, patience))
        reading, recipe = self._read(graph, specs, held, patience)
        if not recipe.rows.borrows:
            self._recipes[dataset] = recipe
        return reading

    def _read(
        self, graph: graphs.Graph, specs: Specs, held: Held, patience: waiting.Patience
    ) -> tuple[Reading, recipes.Recipe]:
        recipes.check_ends(graph.output)
        split = recipes.split(graph)
        recipe = split.recipe
        key = recipe.rows.key()  # Before reading, so that a change meanwhile is seen.
        if key and (length := held(key)) is not None:
            return _serve(recipe, key, None, length, patience), recipe
        digest = (split.keep or recipe.rows).digest
        if not self._unsplittable.get(digest):
            try:
                table = self._rows(split, graph.library, specs, patience)
                return _serve(recipe, key, table, table.length, patience), recipe
            except (tables.TooLargeError, graphs.UnreadableError):
                self._unsplittable.put(digest, True)
            except tf.errors.OpError:
                # The pipeline as it was written may never reach the faulty element.
                if not split.stops_early and not split.recipe.rows.repeatable:
                    raise
        whole = fingerprints.Fingerprinter(graph.library)(graph.output)
        recipe = recipes.Recipe(whole, redraws=recipe.redraws)
        key = whole.key()
        if key and (length := held(key)) is not None:
            return _serve(recipe, key, None, length, patience), recipe
        variant = graphs.load(graphs.serialize(graph.output, graph.library))
        table = tables.iterate(variant, specs, patience)
        return _serve(recipe, key, table, table.length, patience), recipe

    def _rows(
        self,
        split: recipes.Split,
        library: Any,
        specs: Specs,
        patience: waiting.Patience,
    ) -> tables.Table:
        limit = _SPECULATION_BYTES if split.stops_early else math.inf
        source = split.source
        if not split.stages:
            return tables.read(source, library, _specs(source), patience, limit)
        if split.keep and (key := split.keep.key()):
            own, table = _specs(source), self._sources.get(key)
            if table is None:
                table = tables.read(source, library, own, patience, limit)
                self._sources.put(key, table, table.nbytes)
            source = tables.to_node(table, own)
        return tables.read(
            orders.chained(source, split.stages), library, specs, patience
        )


def _specs(node: graphs.Node) -> Specs:
    specs = graphs.specs_of(node)
    if not specs or any(spec.dtype in (tf.variant, tf.resource) for spec in specs):
        raise graphs.UnreadableError
    return specs


def _serve(
    recipe: recipes.Recipe,
    key: str | None,
    table: tables.Table | None,
    length: int,
    patience: waiting.Patience,
) -> Reading:
    picks = recipe.order.picks(length, patience) if recipe.order else None
    return Reading(key, table, recipe.batch, picks, recipe.redraws)
