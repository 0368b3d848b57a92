"""Reads one dataset, as far as the worker does not hold it already."""

from __future__ import annotations

import dataclasses
import math
import weakref
from collections.abc import Callable, Hashable

import tensorflow as tf

from tff_xla_bridge._src import errors
from tff_xla_bridge._src.caches import LRUCache
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import fingerprints, graphs, orders, recipes, tables
from tff_xla_bridge._src.data.graphs import Library, Specs
from tff_xla_bridge._src.data.recipes import Recipe
from tff_xla_bridge._src.data.sequences import Copy, Pass, UnreadSequence

# How much of a source is read to keep it, when the pipeline may need only its start.
_SPECULATION_BYTES = 1 << 24
_UNSPLITTABLE = 1 << 16  # How many sources to remember that could not be read alone.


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
        self._recipes = weakref.WeakKeyDictionary[
            tf.data.Dataset, dict[Hashable, Recipe]
        ]()
        self._sources = LRUCache[tables.Table](cache_bytes)
        self._unsplittable = LRUCache[bool](_UNSPLITTABLE)

    def recall(self, sequence: UnreadSequence) -> Reading | None:
        """Answers at once if that takes no TensorFlow, and so needs no thread."""
        source = sequence.source
        if isinstance(source, tables.Table):
            return Reading(None, source)
        recipe = self._recipe(sequence)
        if recipe is None or recipe.order:
            return None
        name = _name(sequence, recipe)
        if name is None or self._stored.get(name) is None:
            return None
        return Reading(name, None, recipe.batch, None, recipe.redraws)

    def read(
        self,
        sequence: UnreadSequence,
        token: CancelToken,
        check_passes: Callable[[], None],
    ) -> Reading:
        """Reads a sequence that is not a table.

        `check_passes` may stop it before a generator has given up any elements.
        """
        recipe = self._recipe(sequence)
        if recipe and (found := self._find(recipe, _name(sequence, recipe), token)):
            return found
        source = sequence.source
        try:
            graph = sequence.graph()
        except graphs.UnreadableError:
            if isinstance(source, Pass):
                raise errors.UnsplittableError(source.copy.passes.owner) from None
            return _read_live(sequence, token)
        in_turn = (
            isinstance(source, Pass)
            and len(source.copy.pipelines) > 1
            and recipes.has_seeds(graph)
        )
        read = source.copy.pipelines if in_turn else [graph]
        if any(recipes.is_endless(pipeline.output) for pipeline in read):
            if isinstance(source, Pass):
                raise errors.UnsplittableError(source.copy.passes.owner)
            raise errors.EndlessError
        if recipes.redraws(graph):
            check_passes()
        try:
            if in_turn:
                reading, recipe = self._read_in_turn(sequence, source.copy, token)
            else:
                reading, recipe = self._read(sequence, graph, token)
        except tf.errors.InvalidArgumentError as error:
            if not isinstance(source, Pass):
                raise
            raise errors.CheckError(error.node_def, error.op, error.message) from None
        dataset, which = sequence.identity()
        # The values of resources are part of the graph.
        if dataset is not None and not recipe.rows.reads_resources:
            self._recipes.setdefault(dataset, {})[which] = recipe
        return reading

    def _recipe(self, sequence: UnreadSequence) -> Recipe | None:
        dataset, which = sequence.identity()
        return None if dataset is None else self._recipes.get(dataset, {}).get(which)

    def _read_in_turn(
        self, sequence: UnreadSequence, copy: Copy, token: CancelToken
    ) -> tuple[Reading, Recipe]:
        """Reads a pass whose order depends on the passes before it, if any."""
        index = sequence.source.index
        if copy.splits and not (split := copy.splits[index]).stops_early:
            name = _name(sequence, split.recipe)
            if found := self._find(split.recipe, name, token):
                return found, split.recipe
            library, specs = copy.pipelines[index].library, sequence.element.specs
            table = self._rows(split, library, specs, token)
            return _reading(
                split.recipe, name, table, table.length, token
            ), split.recipe
        every = copy.fingerprint
        recipe = Recipe(dataclasses.replace(every, digest=b"%d" % index + every.digest))
        name = _name(sequence, recipe)
        found = self._find(recipe, name, token)
        return found or Reading(name, copy.in_turn(token)[index]), recipe

    def _read(
        self, sequence: UnreadSequence, graph: graphs.Graph, token: CancelToken
    ) -> tuple[Reading, Recipe]:
        split, specs = recipes.split(graph), sequence.element.specs
        recipe = split.recipe
        name = _name(sequence, recipe)  # Before reading, so a change meanwhile is seen.
        is_exact = not recipes.depends_on_rewrites(graph)
        if is_exact and (found := self._find(recipe, name, token)):
            return found, recipe
        digest = (split.keep or recipe.rows).digest
        if is_exact and not self._unsplittable.get(digest):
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
        name = _name(sequence, recipe)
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


def _name(sequence: UnreadSequence, recipe: Recipe) -> str | None:
    """Returns the name under which the worker can store the rows, if it can."""
    # The same rows have their columns in another order under another type.
    key = recipe.rows.key()
    return key and f"{key}{sequence.element.order}"


def _read_live(sequence: UnreadSequence, token: CancelToken) -> Reading:
    """Reads a dataset that cannot be taken apart."""
    if isinstance(dataset := sequence.source, bytes):
        variant = graphs.load(dataset)
    elif dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise errors.EndlessError
    else:
        variant = tf.data.experimental.to_variant(dataset)
    return Reading(None, tables.iterate(variant, sequence.element.specs, token))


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
