"""How a population holds its clients' data.

A `Store` keeps each client as the Python object that it is, which suits any data. Its
subclass `Arrays` keeps regular numbers once, in buffers that CPU devices read in place,
and `Loaded` keeps only a function. `of` and `of_rows` choose the class.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import (
    bulk_convert,
    checksums,
    examples,
    joining,
    random_data,
    rounding,
)
from tff_xla._src.runtime.client_data.lazy_clients import LazyData
from tff_xla._src.runtime.client_data.per_client import (
    CohortView,
    HostData,
    Joined,
    PerClient,
)
from tff_xla._src.values import structures
from tff_xla._src.values.structures import MismatchError, foreign

Ids = tuple[Hashable, ...]
# Takes a client's position and its number of examples, and returns the rows to keep.
Pick = Callable[[int, int], np.ndarray]

_SAMPLED = 8  # How many clients of a `Loaded` its checksum loads.


def of(clients: Iterable[PyTree], ids: Iterable[Hashable] | None = None) -> "Store":
    """Copies the clients' data. The ids are their positions, unless they are given."""
    with_datasets: dict[int, PyTree] = {}
    drew = False

    def noted() -> Iterable[PyTree]:
        nonlocal drew
        for position, client in enumerate(foreign.in_one_order(clients)):
            if not (datasets := random_data.datasets_in(client)):
                yield client
                continue
            with_datasets[position], before = client, random_data.generators(datasets)
            yield client  # It is read before the next one is asked for.
            drew = drew or random_data.generators(datasets) != before

    store = of_one_draw(noted(), ids)
    store.sources = random_data.sources(with_datasets, drew)
    return store


def of_rows(columns: PyTree, ids: Ids, rows: Sequence[np.ndarray]) -> "Arrays":
    """Copies for each id its rows of the columns, which are a sequence of examples."""
    leaves, tree = jax.tree.flatten(columns)
    build = functools.partial(jax.tree.unflatten, tree)
    return Arrays(ids, build, *joining.gather(leaves, rows), "rows")


def of_one_draw(clients: Iterable[PyTree], ids: Iterable[Hashable] | None) -> "Store":
    """As `of`, with one draw of each random data set."""
    (build, leaves, lengths, form, empty_lists), rest = joining.join(clients)
    ids = tuple(range(len(lengths) + len(rest)) if ids is None else ids)
    arrays = Arrays(ids[: len(lengths)], build, leaves, lengths, form, empty_lists)
    if not rest:
        return arrays
    return Store(ids, [*map(arrays.held, range(len(lengths))), *rest])


class Store:
    """The ids of some clients, and a list of their data."""

    def __init__(self, ids: Ids, objects: Sequence[PyTree] = ()) -> None:
        self.ids, self.objects = ids, objects
        # By position, the clients whose random data sets are read anew for each call.
        self.sources: dict[int, random_data.Source] = {}
        self._by_type: dict[fl.Type, list[HostData]] = {}
        self._lock = threading.Lock()

    def held(self, position: int) -> PyTree:
        """Returns a client's data in the form that they had. Do not change them."""
        return self.objects[position]

    def client(self, position: int) -> PyTree:
        """As `held`, but returns the `random_data.Source` of a random client."""
        return self.sources.get(position) or self.held(position)

    def flat_values(self, member: fl.Type, positions: np.ndarray) -> list[PerClient]:
        """Returns the flat values of a cohort whose members have the type `member`."""
        if self.sources:
            given = (random_data.given(self.client(i)) for i in positions)
            return [*of_one_draw(given, self._ids_at(positions))._convert(member)]
        with self._lock:
            if member not in self._by_type:
                self._by_type[member] = self._convert(member)
            return [CohortView(x, positions) for x in self._by_type[member]]

    def take(self, positions: Sequence[int], pick: Pick | None = None) -> "Store":
        """Returns a store of some clients, each with the examples that `pick` keeps."""
        clients = (self._picked(i, pick) for i in positions)
        return of(clients, self._ids_at(positions))

    def checksum(self) -> str:
        """Hashes the clients' data, unless they are random."""
        clients = map(self.held, range(len(self.ids)))
        return "random" if self.sources else checksums.of_clients(clients)

    def _convert(self, member: fl.Type) -> list[HostData]:
        """Returns the flat values of all the clients."""
        clients = list(map(self.held, range(len(self.ids))))
        if any(type(x) is tuple for x in clients):  # It may list elements, or columns.
            with contextlib.suppress(MismatchError):
                return self._split(clients, member)
        return _from_tables(clients, member) or self._split(clients, member)

    def _split(self, clients: Sequence[PyTree], member: fl.Type) -> list[HostData]:
        return bulk_convert.split(clients, member, bulk_convert.by_id(self.ids))

    def _ids_at(self, positions: Iterable[int]) -> Ids:
        return tuple(self.ids[i] for i in positions)

    def _picked(self, position: int, pick: Pick | None) -> PyTree:
        client = self.client(position)
        if pick is None:
            return random_data.given(client)
        if isinstance(client, random_data.Source):
            client = random_data.fixed_examples(self.ids[position], client)
        client = list(client) if self._has_tuples_of_examples else client
        return examples.at(client, pick(position, examples.count(client)))

    @functools.cached_property
    def _has_tuples_of_examples(self) -> bool:
        clients = map(self.client, range(len(self.ids)))
        return examples.are_in_tuples(map(random_data.draw, clients))


class Arrays(Store):
    """Clients whose elements have one structure, with one buffer for each leaf.

    The buffers are the same however the clients were given. `form` says how that was:

    - `"elements"`: each as a list of elements.
    - `"columns"`: each as an array, or a dict or a tuple of equally long arrays. A type
      may also read those as tensors, or a tuple as a list of elements.
    - `"rows"`: as rows of shared columns, so each is a sequence whatever the type.
    """

    def __init__(
        self,
        ids: Ids,
        build: Callable[[Iterable[Any]], PyTree],
        leaves: Sequence[Joined],
        lengths: np.ndarray,
        form: str,
        empty_lists: frozenset[int] = frozenset(),
    ) -> None:
        """`build` puts leaves together. `empty_lists` are the clients given as `[]`."""
        super().__init__(ids)
        self.build, self.leaves, self.lengths, self.form = build, leaves, lengths, form
        self._empty_lists, self._starts = empty_lists, np.cumsum(lengths) - lengths

    def held(self, position: int) -> PyTree:
        if self.form == "elements" or position in self._empty_lists:
            return self._elements(position)
        start = self._starts[position]
        rows = slice(start, start + self.lengths[position])
        return self.build([leaf.stacked[rows] for leaf in self.leaves])

    def take(self, positions: Sequence[int], pick: Pick | None = None) -> Store:
        if self.form != "rows":
            return super().take(positions, pick)
        pick = pick or (lambda _, count: np.arange(count))
        rows = [self._starts[i] + pick(i, int(self.lengths[i])) for i in positions]
        columns = self.build([leaf.stacked for leaf in self.leaves])
        return of_rows(columns, self._ids_at(positions), rows)

    def checksum(self) -> str:
        if self.sources or not self.lengths.any():
            return super().checksum()
        return checksums.of_joined(self.build(self.leaves), self.lengths)

    def _elements(self, position: int) -> list[PyTree]:
        start = self._starts[position]
        indices = range(start, start + self.lengths[position])
        return [self.build([leaf[i] for leaf in self.leaves]) for i in indices]

    def _convert(self, member: fl.Type) -> list[HostData]:
        if (view := self._view(member)) is not None:
            return [view]
        if self.form == "columns":
            return super()._convert(member)
        return self._split(list(map(self._elements, range(len(self.ids)))), member)

    def _view(self, member: fl.Type) -> HostData | None:
        """Reads the buffers as sequences, and copies only leaves of another dtype.

        It gives `None` if they do not fit. The general conversion then says where.
        """
        if not (isinstance(member, fl.SequenceType) and self.lengths.any()):
            return None
        first = self.held(int(np.argmax(self.lengths > 0)))
        if self.form == "columns" and type(first) is tuple:
            with contextlib.suppress(MismatchError):
                self._split([first], member)
                return None  # It fits as a list of elements, and that reading is first.

        def part(number: object, tensor: fl.Type) -> Joined:
            if not (isinstance(number, int) and isinstance(tensor, fl.TensorType)):
                raise MismatchError(tensor, "another structure")
            return self.leaves[number].as_type(tensor)

        numbers = self.build(range(len(self.leaves)))
        try:
            parts = structures.flatten(numbers, member.element, part)
        except MismatchError:
            return None
        return HostData(member, parts, self.lengths)


class Loaded(Store):
    """Clients that a function loads when they run, with a cache of the latest."""

    def __init__(
        self, ids: Ids, load: Callable[[Any], PyTree], cache_size: int = 1024
    ) -> None:
        super().__init__(ids)
        self.load = load
        self._cached = functools.lru_cache(cache_size)(random_data.keeping(load))

    def client(self, position: int) -> PyTree:
        return self._cached(self.ids[position])

    def flat_values(self, member: fl.Type, positions: np.ndarray) -> list[PerClient]:
        load, ids = random_data.for_one_call(self._cached), self._ids_at(positions)
        count = len(structures.flat_types(member))
        return [LazyData(load, ids, member, index) for index in range(count)]

    def take(self, positions: Sequence[int], pick: Pick | None = None) -> Store:
        places = {self.ids[i]: i for i in positions}
        return Loaded(tuple(places), lambda key: self._picked(places[key], pick))

    def checksum(self) -> str:
        count = len(self.ids)
        spread = np.linspace(0, count - 1, min(count, _SAMPLED), dtype=int)
        loaded = list(map(self.client, spread))
        is_random = any(isinstance(x, random_data.Source) for x in loaded)
        return "random" if is_random else checksums.of_clients(loaded)

    # Telling would load every client, so a tuple is split as columns.
    _has_tuples_of_examples = False


def _from_tables(clients: Sequence[PyTree], member: fl.Type) -> list[HostData] | None:
    """Converts clients such as data frames by column, with no object for each row."""
    if not isinstance(member, fl.SequenceType):
        return None

    def converted(client: PyTree) -> PyTree:
        if type(client) is list and client:
            raise MismatchError("columns", "a list of elements")
        columns = [] if type(client) is list else _columns(client, member.element)
        return tuple(columns) if any(map(len, columns)) else []

    try:
        (_, leaves, lengths, *_), rest = joining.join(map(converted, clients))
    except MismatchError:
        return None
    return None if rest or not lengths.any() else [HostData(member, leaves, lengths)]


def _columns(value: PyTree, element: fl.Type) -> list[np.ndarray]:
    """Lists a column for each tensor of `element`, or raises `MismatchError`."""
    is_tree = isinstance(value, Mapping | tuple)
    if isinstance(element, fl.StructType) and (is_tree or foreign.is_table(value)):
        pairs = zip(structures.fields(value, element), element, strict=True)
        return [column for pair in pairs for column in _columns(*pair)]
    shape = element.shape if isinstance(element, fl.TensorType) else None
    if shape is not None and not is_tree and not structures.has_text(element):
        rounding.require_exact_matrix(value, element.dtype)
        column = fl.TensorType(element.dtype, [None, *shape])
        return [np.asarray(structures.to_tensor(value, column))]
    raise MismatchError(element, structures.describe(value))
