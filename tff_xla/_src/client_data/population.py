"""`tff_xla.Population`, its cohorts, and the compact form that it keeps data in."""

import array
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import structures
from tff_xla._src.client_data import bulk_convert, host_copies, lazy_clients
from tff_xla._src.client_data.per_client import CohortView, HostData, Joined, PerClient
from tff_xla._src.types import PyTree

Id = TypeVar("Id", bound=Hashable)


class Population:
    """The data of all the clients, packed once and kept on the devices.

    `population[ids]` is a cohort, to pass wherever a value at the clients is wanted. A
    slice or a boolean mask also picks one. The population itself stands for all of its
    clients. The data are copied, so later changes to them have no effect.

    Args:
        clients: A list of the clients' data, or a mapping from ids to them. A client's
            data are what a computation takes for it, most often a list of batches or
            of single examples.

    >>> population = tff_xla.Population({"ann": [1.0, 2.0], "bob": [3.0], "eve": []})
    >>> cohort = population[["eve", "ann"]]
    >>> cohort.ids
    ('eve', 'ann')
    >>> data_type = fl.FederatedType(fl.SequenceType(np.float32), fl.CLIENTS)
    >>> sums = fl.federated_computation(fl.sequence_sum, data_type)
    >>> [float(x) for x in sums(cohort)]
    [0.0, 3.0]
    """

    def __init__(self, clients: Iterable[object]) -> None:
        if structures.foreign.is_table(clients):
            raise TypeError(
                "Group the rows by client first: "
                "`Population(dict(list(frame.groupby(column))))`."
            )
        members = clients.values() if isinstance(clients, Mapping) else clients
        self._data = _store(map(host_copies.take, members))
        self._positional = not isinstance(clients, Mapping)
        self._ids = tuple(range(len(self._data)) if self._positional else clients)
        self._by_type: dict[fl.Type, list[HostData]] = {}
        self._lock = threading.Lock()
        self._load: Callable[[Hashable], object] | None = None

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
        if isinstance(members, _Compact):
            if values := members.flat_values(member):
                return values
            members = members.members()
        return bulk_convert.split(members, member, bulk_convert.by_id(self._ids))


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


def _store(members: Iterable[PyTree]) -> "_Compact | list[PyTree]":
    """Keeps clients compactly if each is a list of alike elements, else as they are."""
    members, builder = iter(members), _Builder()
    for member in members:
        if not builder.add(member):
            return [*builder.finish().members(), member, *members]
    return builder.finish()


@dataclasses.dataclass(frozen=True, eq=False)
class _Compact:
    """Clients whose elements have one structure, with one buffer for each leaf."""

    tree: Any  # The treedef of an element; `None` if there are no elements.
    leaves: Sequence[Joined]
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def members(self) -> list[PyTree]:
        elements = (self.tree.unflatten(x) for x in zip(*self.leaves, strict=True))
        return [list(itertools.islice(elements, n)) for n in self.lengths]

    def flat_values(self, type_spec: fl.Type) -> list[HostData] | None:
        """Returns the flat values, if the arrays have this type as they are."""
        if not (self.leaves and isinstance(type_spec, fl.SequenceType)):
            return None
        # One element of each shape stands for all.
        firsts = [np.unique(leaf.sizes, return_index=True)[1] for leaf in self.leaves]
        indices = np.unique(np.concatenate(firsts))
        samples = [[leaf[i] for i in indices] for leaf in self.leaves]
        elements = list(map(self.tree.unflatten, zip(*samples, strict=True)))
        # The type may order the leaves differently, so each is found by its first
        # sample. One that had to be converted is a new array, and is not found.
        sources = {id(s[0]): leaf for s, leaf in zip(samples, self.leaves, strict=True)}
        with contextlib.suppress(structures.MismatchError, KeyError):
            [value] = bulk_convert.split([elements], type_spec, str)
            parts = [sources[id(part[0])] for part in value.parts]
            return [HostData(type_spec, parts, self.lengths)]
        return None


class _Builder:
    """Appends clients to buffers one at a time, so that their data are held once."""

    def __init__(self) -> None:
        self._tree: Any = None
        # For each leaf, the one dtype, rank and inner shape of its arrays.
        self._kinds: list[set[tuple[np.dtype, int, tuple[int, ...]]]] = []
        # For each leaf, its arrays' bytes and first sizes. Both grow in place.
        self._buffers: list[tuple[bytearray, array.array[int]]] = []
        self._lengths = array.array("i")

    def add(self, member: object) -> bool:
        """Appends a client, or returns `False` and changes nothing."""
        if type(member) is not list:
            return False
        if member:
            if (parts := self._parts(member)) is None:
                return False
            for part, (buffer, sizes) in zip(parts, self._buffers, strict=True):
                buffer += b"".join([x.tobytes() for x in part])
                sizes.extend([len(x) if x.ndim else 1 for x in part])
        self._lengths.append(len(member))
        return True

    def _parts(self, member: list[PyTree]) -> list[list[np.ndarray]] | None:
        """Lists the arrays of each leaf, if all the elements are like those so far."""
        try:
            leaves, tree = jax.tree.flatten(member)
            [element] = set(jax.tree_util.treedef_children(tree))
        except (TypeError, ValueError):  # Their structures differ, or JAX has none.
            return None
        if not leaves or not all(
            (type(x) is np.ndarray or isinstance(x, np.generic))
            and x.dtype.kind not in "OSU"
            and x.dtype.names is None
            for x in leaves
        ):
            return None
        count = len(leaves) // len(member)
        parts = [leaves[i::count] for i in range(count)]
        kinds = [{(x.dtype, x.ndim, x.shape[1:]) for x in part} for part in parts]
        if self._tree is None and all(len(kind) == 1 for kind in kinds):
            self._tree, self._kinds = element, kinds
            self._buffers = [(bytearray(), array.array("i")) for _ in parts]
        return parts if (kinds, element) == (self._kinds, self._tree) else None

    def finish(self) -> _Compact:
        leaves = [
            Joined(buffer, np.array(sizes, np.int32), *kind)
            for (buffer, sizes), (kind,) in zip(self._buffers, self._kinds, strict=True)
        ]
        return _Compact(self._tree, leaves, np.array(self._lengths, np.int32))
