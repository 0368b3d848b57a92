"""`tff_xla.Population`."""

import array
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import structures
from tff_xla._src.client_data import bulk_convert, host_copies, lazy_clients, per_client


def store(members: Iterable[Any]) -> "Compact | list[Any]":
    """Keeps clients compactly if each is a list of alike elements, else as they are."""
    members, builder = iter(members), _Builder()
    for member in members:
        if not builder.add(member):
            return [*builder.finish().members(), member, *members]
    return builder.finish()


class Compact:
    """Clients whose elements have one structure, with a `Joined` for each leaf."""

    def __init__(
        self, tree: Any, leaves: Sequence[per_client.Joined], lengths: np.ndarray
    ) -> None:
        self._tree, self._leaves, self._lengths = tree, leaves, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def members(self) -> list[Any]:
        elements = (self._tree.unflatten(x) for x in zip(*self._leaves, strict=True))
        return [list(itertools.islice(elements, n)) for n in self._lengths]

    def flat_values(self, type_spec: fl.Type) -> list[per_client.HostData] | None:
        """Returns the atoms, if the arrays have the type `spec` as they are."""
        if not (self._leaves and isinstance(type_spec, fl.SequenceType)):
            return None
        # One element of each shape stands for all.
        firsts = [np.unique(leaf.sizes, return_index=True)[1] for leaf in self._leaves]
        indices = np.unique(np.concatenate(firsts))
        samples = [[leaf[i] for i in indices] for leaf in self._leaves]
        elements = list(map(self._tree.unflatten, zip(*samples, strict=True)))
        sources = {
            id(s[0]): leaf for s, leaf in zip(samples, self._leaves, strict=True)
        }
        with contextlib.suppress(structures.MismatchError, KeyError):
            [value] = bulk_convert.split([elements], type_spec, str)
            parts = [sources[id(part[0])] for part in value.parts]
            return [per_client.HostData(type_spec, parts, self._lengths)]
        return None


class _Builder:
    def __init__(self) -> None:
        self._tree: Any = None
        self._kinds: list[Any] = []
        self._buffers: list[bytearray] = []  # They grow in place.
        self._sizes: list[array.array[int]] = []
        self._lengths = array.array("i")

    def add(self, member: Any) -> bool:
        """Appends a client, or returns `False` and changes nothing."""
        if type(member) is not list:
            return False
        if member:
            if (parts := self._parts(member)) is None:
                return False
            for part, buffer, sizes in zip(
                parts, self._buffers, self._sizes, strict=True
            ):
                buffer += b"".join([x.tobytes() for x in part])
                sizes.extend([len(x) if x.ndim else 1 for x in part])
        self._lengths.append(len(member))
        return True

    def _parts(self, member: list[Any]) -> list[list[Any]] | None:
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
            self._buffers = [bytearray() for _ in parts]
            self._sizes = [array.array("i") for _ in parts]
        return parts if (kinds, element) == (self._kinds, self._tree) else None

    def finish(self) -> Compact:
        leaves = [
            per_client.Joined(buffer, np.array(sizes, np.int32), *kind)
            for buffer, sizes, (kind,) in zip(
                self._buffers, self._sizes, self._kinds, strict=True
            )
        ]
        return Compact(self._tree, leaves, np.array(self._lengths, np.int32))


class Population:
    """The data of all the clients, packed once and kept on the devices.

    `clients` is a list, or a mapping from ids. Each client is what a computation
    takes for it, most often a list of batches or of single examples. The data are
    copied, so later changes to them have no effect.

    `population[ids]` is a cohort, to pass wherever a value at the clients is wanted.
    The population itself stands for all of its clients.

    >>> population = Population({"ann": [1.0, 2.0], "bob": [3.0], "eve": []})
    >>> population[["eve", "ann"]].ids
    ('eve', 'ann')
    """

    def __init__(self, clients: Iterable[Any] | Mapping[Hashable, Any]) -> None:
        if structures.foreign.is_table(clients):
            raise TypeError(
                "Group the rows by client first: "
                "`Population(dict(list(frame.groupby(column))))`."
            )
        members = clients.values() if isinstance(clients, Mapping) else clients
        self._data = store(map(host_copies.take, members))
        self._positional = not isinstance(clients, Mapping)
        self._ids = tuple(range(len(self._data)) if self._positional else clients)
        self._by_type: dict[fl.Type, list[per_client.HostData]] = {}
        self._lock = threading.Lock()
        self._load: Callable[[Any], Any] | None = None

    @classmethod
    def from_function(
        cls,
        load: Callable[[Any], Any],
        ids: Iterable[Hashable],
        *,
        cache_size: int = 1024,
    ) -> "Population":
        """Returns a population whose clients are loaded, by `load(id)`, when they run.

        Each host loads only the clients that it runs, and keeps the `cache_size` that
        it used last. `load` must always give the same data for an id.
        """
        population = cls(dict.fromkeys(ids, 0))
        population._load = functools.lru_cache(cache_size)(
            lambda i: host_copies.take(load(i))
        )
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
            if bounded and any(
                type(k) is int and k != i for i, k in enumerate(self._ids)
            ):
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
    def _index(self) -> dict[Any, int]:
        return {key: index for index, key in enumerate(self._ids)}

    def _flat_values(self, type_spec: fl.Type) -> list[per_client.HostData]:
        with self._lock:
            if type_spec not in self._by_type:
                self._by_type[type_spec] = self._split(type_spec)
            return self._by_type[type_spec]

    def _split(self, type_spec: fl.Type) -> list[per_client.HostData]:
        members = self._data
        if isinstance(members, Compact):
            if values := members.flat_values(type_spec):
                return values
            members = members.members()
        return bulk_convert.split(
            members, type_spec, lambda i: f", the client {self._ids[i]!r}"
        )


def _are_positions(ids: Any, count: int) -> bool:
    """Tells an array that needs no lookup for each id."""
    return (
        type(ids) is np.ndarray
        and (ids.ndim, ids.dtype.kind) == (1, "i")
        and ids.min(initial=0) >= 0
        and ids.max(initial=0) < count
    )


class _UnknownClientError(KeyError, IndexError):
    __str__ = Exception.__str__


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


def flat_values(
    value: Population | Cohort, type_spec: fl.Type
) -> list[per_client.PerClient]:
    """Returns the atoms of a cohort whose members have the type `spec`."""
    cohort = value[:] if isinstance(value, Population) else value
    if (load := cohort._population._load) is not None:
        source = lazy_clients.Source(load, cohort.ids, type_spec)
        return [
            lazy_clients.LazyData(source, i)
            for i in range(len(structures.flat_types(type_spec)))
        ]
    population_data = cohort._population._flat_values(type_spec)
    return [
        per_client.CohortView(flat_value, cohort._indices)
        for flat_value in population_data
    ]
