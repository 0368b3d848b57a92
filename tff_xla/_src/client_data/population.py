"""`tff_xla.Population`, and its cohorts."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import federated_language as fl
import jax
import numpy as np
from numpy.typing import ArrayLike

from tff_xla._src import structures
from tff_xla._src.client_data import (
    bulk_convert,
    checksums,
    compact,
    host_copies,
    lazy_clients,
)
from tff_xla._src.client_data.per_client import CohortView, HostData, PerClient
from tff_xla._src.structures import foreign
from tff_xla._src.types import PyTree

Id = TypeVar("Id", bound=Hashable)

_SAMPLED = 8  # How many clients of `from_function` a checksum loads.


class Population:
    """The data of all the clients, packed once and kept on the devices.

    `population[ids]` is a cohort, to pass wherever a value at the clients is wanted. A
    slice or a boolean mask also picks one. The population itself stands for all of its
    clients. The data are copied, so later changes to them have no effect.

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
        self._data = compact.store(map(host_copies.take, foreign.in_one_order(members)))
        self._positional = not isinstance(clients, Mapping)
        self._ids = tuple(range(len(self._data)) if self._positional else clients)
        self._by_type: dict[fl.Type, list[HostData]] = {}
        self._lock = threading.Lock()
        self._load: Callable[[Hashable], object] | None = None
        self._schema: Any = None  # `tff_xla.data` notes here what codes stand for.

    @classmethod
    def from_function(
        cls, load: Callable[[Id], object], ids: Iterable[Id], *, cache_size: int = 1024
    ) -> "Population":
        """Returns a population whose clients are loaded only when they run.

        Args:
            load: Returns the data of the client with an id. It must always give the
                same data for the same id.
            ids: The ids of all the clients.
            cache_size: How many of the clients that it used last each host keeps.

        Returns:
            A population, of which each host loads only the clients that it runs.
        """
        population = cls(dict.fromkeys(ids, 0))
        cached = functools.lru_cache(cache_size)
        population._load = cached(lambda i: host_copies.take(load(i)))
        return population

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
        if self._load is not None:
            return host_copies.take(self._load(self._ids[index]))
        if isinstance(self._data, compact.Compact):
            return self._data.member(index)
        return host_copies.take(self._data[index])

    def _checksum(self) -> str:
        """Hashes the clients' data; of `from_function`, those of a few clients."""
        if self._load is None:
            return checksums.of_clients(self._data)
        spread = np.linspace(0, len(self) - 1, min(len(self), _SAMPLED), dtype=int)
        return checksums.of_clients(self._load(self._ids[i]) for i in spread)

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
                self._by_type[member] = self._split(member)
            return self._by_type[member]

    def _split(self, member: fl.Type) -> list[HostData]:
        members = self._data
        if isinstance(members, compact.Compact):
            if values := members.flat_values(member):
                return values
            members = members.members()
        split = functools.partial(
            bulk_convert.split, members, member, bulk_convert.by_id(self._ids)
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
        if (load := self._population._load) is not None:
            return lazy_clients.flat_values(load, self.ids, member)
        return [
            CohortView(x, self._indices) for x in self._population._converted(member)
        ]
