"""The forms in which one atom of all the clients is held between programs."""

import abc
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import errors, padding, sequences, structures
from tff_xla._src.devices import multihost
from tff_xla._src.sequences import columns, pytrees


class Joined(Sequence[np.ndarray]):
    """Takes over `buffer`. The arrays differ at most in `sizes`, their first axis."""

    def __init__(
        self,
        buffer: bytearray,
        sizes: np.ndarray,
        dtype: np.dtype,
        rank: int,
        inner: tuple[int, ...],
    ) -> None:
        self.sizes, self._rank, self._ends = sizes, rank, np.cumsum(sizes)
        # The last array is read with as many rows as the longest, rounded up.
        used, rows = len(buffer), int(self._ends[-1]) + columns.bucket(int(sizes.max()))
        size = rows * math.prod(inner) * dtype.itemsize
        buffer += bytes(size - used + columns.ALIGNMENT)
        raw = np.frombuffer(buffer, np.uint8)
        start = -raw.ctypes.data % columns.ALIGNMENT
        memoryview(buffer)[start : start + used] = memoryview(buffer)[:used]
        self._rows = raw[start : start + size].view(dtype).reshape(rows, *inner)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        end = self._ends[index]
        rows = self._rows[end - self.sizes[index] : end]
        return rows if self._rank else rows.reshape(())

    def measure(self) -> list[Any]:
        """As `columns.measure` of the arrays' shapes."""
        first = self.sizes if np.ptp(self.sizes) else int(self.sizes[0])
        return [first, *self._rows.shape[1:]] if self._rank else []

    def column(self, axes: columns.Axes) -> columns.Column:
        """Returns the arrays as a column, without copying them."""
        fixed = (None,) * len(axes)
        if axes and isinstance(dim := axes[0], padding.Dim):
            offsets = (self._ends - self.sizes).astype(np.int32)
            sizes, dims = (self.sizes, *fixed[1:]), (dim, *fixed[1:])
            return columns.Column(self._rows, offsets, sizes, dims)
        rows = self._rows[: self._ends[-1]].reshape(len(self), *self[0].shape)
        return columns.Column(rows, None, fixed, fixed)


class PerClient(abc.ABC):
    """A tensor or a sequence for each client."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def member(self, client: int) -> Any:
        """Returns one client's atom: an array or a `Listed`."""

    @abc.abstractmethod
    def select(self, clients: np.ndarray) -> "PerClient":
        """Returns some clients' atoms, without copying their arrays."""

    @property
    def lengths(self) -> np.ndarray | None:
        """The length of each client's sequence, where it is known on the host."""
        return None


# What a variable of a plan holds: one value, or one for each client.
PlanValue = sequences.FlatValue | PerClient


class HostData(PerClient):
    """NumPy arrays: for each tensor of an element, those of all clients in one list."""

    def __init__(
        self,
        type_spec: fl.Type,
        parts: Sequence[Sequence[Any]],
        lengths: np.ndarray | None,
        shapes: Sequence[Any] | None = None,
    ) -> None:
        self.type_spec, self.parts, self._lengths = type_spec, parts, lengths
        # For each part, its arrays' shapes if they have been listed already.
        self.shapes = shapes or [None] * len(parts)

    @classmethod
    def of(cls, type_spec: fl.Type, members: Sequence[Any]) -> "HostData":
        """Copies a list of atoms."""
        if isinstance(type_spec, fl.TensorType):
            return cls(type_spec, [list(map(np.array, members))], None)
        elements = [element for member in members for element in member.elements]
        parts = [
            [host_copy(element[i]) for element in elements]
            for i in range(len(structures.flat_types(type_spec.element)))
        ]
        return cls(
            type_spec, parts, np.array([len(m.elements) for m in members], np.int32)
        )

    def __len__(self) -> int:
        return len(self.parts[0] if self._lengths is None else self._lengths)

    @property
    def lengths(self) -> np.ndarray | None:
        return self._lengths

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many arrays of each part each client has."""
        return np.ones(len(self), np.int32) if self._lengths is None else self._lengths

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where each client's arrays begin in each part."""
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def measured(self) -> list[list[Any]]:
        """For each part and axis, the one size, or the size of each array."""
        if any(isinstance(part[0], sequences.Listed) for part in self.parts):
            raise errors.NotCompilableError("it takes a sequence of sequences")
        if any(structures.is_text(part[0]) for part in self.parts):
            raise errors.NotCompilableError(
                "it takes strings from clients or sequences"
            )
        return [
            part.measure()
            if isinstance(part, Joined)
            else columns.measure(shapes or [array.shape for array in part])
            for part, shapes in zip(self.parts, self.shapes, strict=True)
        ]

    def member(self, client: int) -> Any:
        if self._lengths is None:
            return self.parts[0][client]
        start = self.starts[client]
        indices = range(start, start + self._lengths[client])
        return sequences.Listed(tuple(part[i] for part in self.parts) for i in indices)

    def indices(self, clients: np.ndarray) -> np.ndarray:
        """Returns where the arrays of `clients` are in each part."""
        counts = self.counts[clients]
        shifts = self.starts[clients] - (np.cumsum(counts) - counts)
        return np.arange(counts.sum()) + np.repeat(shifts, counts)

    def select(self, clients: np.ndarray) -> "HostData":
        indices = self.indices(clients).tolist()
        parts = [[part[i] for i in indices] for part in self.parts]
        lengths = None if self._lengths is None else self._lengths[clients]
        return HostData(self.type_spec, parts, lengths)


@dataclasses.dataclass(frozen=True, eq=False)
class CohortView(PerClient):
    """Some clients of a population, whose data outlive the call."""

    population_data: HostData
    clients: np.ndarray

    def __len__(self) -> int:
        return len(self.clients)

    def member(self, client: int) -> Any:
        return self.population_data.member(self.clients[client])

    def select(self, clients: np.ndarray) -> "CohortView":
        return CohortView(self.population_data, self.clients[clients])

    @property
    def lengths(self) -> np.ndarray | None:
        return (
            None
            if self.population_data.lengths is None
            else self.population_data.lengths[self.clients]
        )


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceData(PerClient):
    """A sealed value whose arrays have a row for each client, at `places`."""

    value: Any
    places: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def select(self, clients: np.ndarray) -> "DeviceData":
        return DeviceData(self.value, self.places[clients])

    @functools.cached_property
    def _fetched(self) -> Any:
        return jax.tree.map(multihost.fetch, self.value)

    def member(self, client: int) -> Any:
        place = self.places[client]
        return pytrees.to_host(jax.tree.map(lambda x: x[place, ...], self._fetched))


def members(value: Any, count: int) -> list[Any]:
    """Lists an atom for each client, also if they all share one."""
    if isinstance(value, PerClient):
        return [value.member(client) for client in range(count)]
    return list(itertools.repeat(value, count))


def host_copy(value: Any) -> Any:
    """Returns a copy on the host, which its source can no longer change."""
    if isinstance(value, sequences.Listed):
        return value.restructure(lambda element: tuple(map(host_copy, element)))
    if structures.is_text(value):
        return value.copy()
    copy = columns.aligned_empty(np.shape(value), value.dtype)
    copy[...] = value
    return copy
