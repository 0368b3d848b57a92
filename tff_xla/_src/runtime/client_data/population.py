"""`tff_xla.Population`, and its cohorts."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import federated_language as fl
import jax
import numpy as np
from numpy.typing import ArrayLike

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import (
    bulk_convert,
    checksums,
    compact,
    host_copies,
    lazy_clients,
    masks,
    random_data,
    rounding,
)
from tff_xla._src.runtime.client_data.per_client import CohortView, HostData, PerClient
from tff_xla._src.values import structures
from tff_xla._src.values.structures import foreign

Id = TypeVar("Id", bound=Hashable)

_SAMPLED = 8  # How many clients of `from_function` a checksum loads.


class Population:
    """The data of all the clients, packed once and kept on the devices.

    `population[ids]` is a cohort, to pass wherever a value at the clients is wanted. A
    slice or a boolean mask also picks one; a mask whose index has the ids is matched by
    those. The population itself stands for all of its clients.

    The data are copied, so later changes to them have no effect. But data sets that
    give other elements each time, as with a shuffle or an augmentation, are read anew
    for each call.

    Args:
        clients: A list of the clients' data, or a mapping from ids to them. A client's
            data are what a computation takes for it, most often a list of batches or
            of single examples. For a sequence, a client can also be an array, a data
            frame, or a dict or a tuple of columns, with a row for each element.

    Examples:
        >>> clients = {"ann": [1.0, 2.0], "bob": [3.0], "eve": []}
        >>> population = tff_xla.Population(clients)
        >>> cohort = population[["eve", "ann"]]
        >>> cohort.ids
        ('eve', 'ann')
        >>> data_type = fl.FederatedType(fl.SequenceType(np.float32), fl.CLIENTS)
        >>> sums = fl.federated_computation(fl.sequence_sum, data_type)
        >>> [float(x) for x in sums(cohort)]
        [0.0, 3.0]
    """

    def __init__(self, clients: Iterable[object]) -> None:
        if foreign.is_table(clients):
            raise TypeError(
                "Group the rows by client first: "
                "`Population(dict(list(frame.groupby(column))))`."
            )
        members = clients.values() if isinstance(clients, Mapping) else clients
        with_datasets: dict[int, object] = {}

        def copied(position: int, member: object) -> object:
            if random_data.datasets_in(member):
                with_datasets[position] = member
            return host_copies.take(member)

        numbered = enumerate(foreign.in_one_order(members))
        self._data = compact.store(itertools.starmap(copied, numbered))
        self._sources = random_data.sources(with_datasets)
        self._positional = not isinstance(clients, Mapping)
        self._ids = tuple(range(len(self._data)) if self._positional else clients)
        self._by_type: dict[fl.Type, list[HostData]] = {}
        self._lock = threading.Lock()
        self._load: Any = None  # The cached function of `from_function`.
        self._schema: Any = None  # `tff_xla.data` notes here what codes stand for.

    @classmethod
    def from_function(
        cls, load: Callable[[Id], object], ids: Iterable[Id], *, cache_size: int = 1024
    ) -> "Population":
        """Returns a population whose clients are loaded only when they run.

        Args:
            load: Returns the data of the client with an id. It must always give the
                same data for the same id, or else a data set that draws them itself.
            ids: The ids of all the clients.
            cache_size: How many of the clients that it used last each host keeps.

        Returns:
            A population, of which each host loads only the clients that it runs.
        """
        population = cls(dict.fromkeys(ids, 0))
        population._load = functools.lru_cache(cache_size)(random_data.keeping(load))
        return population

    @classmethod
    def _of_one_draw(cls, clients: Mapping[Any, object]) -> "Population":
        """Returns a population for a single call, which reads its data sets once."""
        return cls({key: host_copies.take(x) for key, x in clients.items()})

    @classmethod
    def from_columns(
        cls, columns: PyTree, rows: Mapping[Id, ArrayLike]
    ) -> "Population":
        """Returns a population in which each client is a sequence of some rows.

        Args:
            columns: An array of numbers with a row for each example, or a tuple or a
                dict of such arrays.
            rows: For each client's id, the positions of its rows.

        Returns:
            A population that holds one copy of those rows.
        """
        for column in jax.tree.leaves(columns, lambda x: type(x) is list):
            rounding.require_exact_matrix(column)
        columns = jax.tree.map(
            lambda x: (
                x
                if hasattr(x, "dtype") and not foreign.is_pandas(x)
                else foreign.to_numpy(x)
            ),
            columns,
            is_leaf=lambda x: type(x) is list,
        )
        leaves = jax.tree.leaves(columns)
        if len({x.shape[:1] for x in leaves}) != 1 or any(
            x.dtype.kind in "OSUMm" or not x.shape for x in leaves
        ):
            found = ", ".join(f"{x.dtype}{[*x.shape]}" for x in leaves)
            raise ValueError(
                f"Each column needs numbers for each example, got {found}."
            )
        positions = [np.asarray(x, None if len(x) else np.intp) for x in rows.values()]  # type: ignore[arg-type]
        if any(x.dtype.kind not in "iu" or x.ndim != 1 for x in positions):
            raise TypeError("A client's rows must be a list of integer positions.")
        population = cls(dict.fromkeys(rows, ()))
        if any(map(len, positions)):
            population._data = compact.gathered(
                columns, [x.astype(np.intp, copy=False) for x in positions]
            )
        return population

    def client(self, id: Hashable) -> PyTree:
        """Reads one client's data back.

        Args:
            id: The client's id.

        Returns:
            A copy, in the form in which it was given: a list of elements, or columns.
        """
        [index] = self[[id]]._indices
        return host_copies.take(random_data.draw(self._kept(index)))

    def _kept(self, index: int) -> PyTree:
        """Returns a client's data, which may not be changed, or else its source."""
        if self._load is not None:
            return self._load(self._ids[index])
        if index in self._sources:
            return self._sources[index]
        if isinstance(self._data, compact.Compact):
            return self._data.member(index)
        return self._data[index]

    def _checksum(self) -> str:
        """Hashes the clients' data; of `from_function`, those of a few clients."""
        if self._load is None:
            return "random" if self._sources else checksums.of_clients(self._data)
        spread = np.linspace(0, len(self) - 1, min(len(self), _SAMPLED), dtype=int)
        loaded = list(map(self._kept, spread))
        is_random = any(isinstance(x, random_data.Source) for x in loaded)
        return "random" if is_random else checksums.of_clients(loaded)

    @property
    def ids(self) -> tuple[Any, ...]:
        """The keys of the mapping, or the positions in the list."""
        return self._ids

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"<Population of {len(self)} clients>"

    def __getitem__(self, ids: Any) -> "Cohort":
        """Returns the cohort of `ids`, in their order, or of a slice or a mask."""
        if isinstance(ids, slice):
            bounded = (ids.start, ids.stop) != (None, None)
            moved = (type(k) is int and k != i for i, k in enumerate(self._ids))
            if bounded and any(moved):
                raise TypeError(
                    "A slice could mean ids or positions; pass a list of ids."
                )
            return Cohort(self, np.arange(len(self))[ids])
        if isinstance(ids, jax.core.Tracer):
            raise TypeError(
                "A traced index needs `tff_xla.pack(population, type)[positions]`."
            )
        if isinstance(ids, str | bytes) or not np.iterable(ids):
            raise TypeError(f"A cohort needs a list of ids: `population[[{ids!r}]]`.")
        if self._positional and _are_positions(ids, len(self)):
            return Cohort(self, np.array(ids, np.intp))
        if masks.has_keys(ids):
            return Cohort(self, masks.by_keys(ids, self._index))
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if ids and isinstance(ids[0], bool | np.bool_):
            return Cohort(self, np.arange(len(self))[np.array(ids)])
        try:
            return Cohort(self, np.array([self._index[key] for key in ids], np.intp))
        except KeyError as error:
            raise _UnknownClientError(f"{self} has no client {error}.") from None

    @functools.cached_property
    def _index(self) -> dict[Hashable, int]:
        return {key: index for index, key in enumerate(self._ids)}

    def _flat_values_as(self, member: fl.Type) -> Sequence[PerClient]:
        return self[:]._flat_values_as(member)

    def _converted(self, member: fl.Type) -> list[HostData]:
        """Returns the flat values of all clients, converted once for each type."""
        with self._lock:
            if member not in self._by_type:
                self._by_type[member] = _split(self._data, self._ids, member)
            return self._by_type[member]


def _split(
    members: compact.Compact | list[PyTree], ids: Sequence[Hashable], member: fl.Type
) -> list[HostData]:
    """Returns the flat values of these clients, for members of a type."""
    if isinstance(members, compact.Compact):
        if values := members.flat_values(member):
            return values
        members = members.members()
    split = functools.partial(
        bulk_convert.split, members, member, bulk_convert.by_id(ids)
    )
    if any(type(x) is tuple for x in members):  # It may list elements, or columns.
        with contextlib.suppress(structures.MismatchError):
            return split()
    return compact.by_column(members, member) or split()


def _are_positions(ids: object, count: int) -> bool:
    """Tells an array that needs no lookup for each id."""
    return (
        type(ids) is np.ndarray
        and (ids.ndim, ids.dtype.kind) == (1, "i")
        and ids.min(initial=0) >= 0
        and ids.max(initial=0) < count
    )


class _UnknownClientError(KeyError, IndexError):
    __str__ = Exception.__str__  # A `KeyError` would put its message in quotes.


class Cohort:
    """Some clients of a `Population`."""

    def __init__(self, population: Population, indices: np.ndarray) -> None:
        self._population, self._indices = population, indices

    @property
    def ids(self) -> tuple[Any, ...]:
        """The ids of the clients, in the order of the results."""
        return tuple(self._population.ids[index] for index in self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, positions: slice) -> "Cohort":
        if not isinstance(positions, slice):
            raise TypeError("A cohort can only be sliced; index its population by ids.")
        return Cohort(self._population, self._indices[positions])

    def __repr__(self) -> str:
        return f"<Cohort of {len(self)} of {len(self._population)} clients>"

    def _flat_values_as(self, member: fl.Type) -> Sequence[PerClient]:
        """Returns the flat values of the cohort, for members of this type."""
        population = self._population
        if population._load is not None:
            load = random_data.for_one_call(population._load)
            return lazy_clients.flat_values(load, self.ids, member)
        if population._sources:
            drawn = (random_data.draw(population._kept(i)) for i in self._indices)
            return _split(compact.store(drawn), self.ids, member)
        return [CohortView(x, self._indices) for x in population._converted(member)]
