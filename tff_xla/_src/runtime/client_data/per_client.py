"""The forms in which one flat value of all the clients is held between programs."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.base.types import PyTree
from tff_xla._src.passes import padding
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import FlatValue, Listed, columns, pytrees

Shapes = Sequence[tuple[int, ...]]
Measured = list[int | np.ndarray]  # For each axis, its one size or each array's size.

TAKES_STRINGS = "it takes strings from clients or sequences"
CHUNK_BYTES = 1 << 22  # Large buffers are copied in pieces, to keep temporaries small.


class Joined(Sequence[np.ndarray]):
    """How a population stores a part of its `HostData`: end to end in one buffer.

    The arrays differ at most in `sizes`, the lengths of their first axes; a scalar is
    one row. A device reads each array with as many rows as the longest, rounded up, so
    spare rows follow the last if the sizes vary.
    """

    def __init__(self, rows: np.ndarray, sizes: np.ndarray, rank: int) -> None:
        self._rows, self.sizes, self._rank = rows, sizes, rank

    @classmethod
    def of_rows(cls, column: np.ndarray) -> "Joined":
        """Returns a view in which each row of `column` is one of the arrays."""
        count, size, *inner = column.shape if column.ndim > 1 else (len(column), 1)
        sizes = np.broadcast_to(np.int32(size), count)
        joined = cls(column.reshape(count * size, *inner), sizes, column.ndim - 1)
        joined.stacked = column
        return joined

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        if self.stacked is not None:
            return self.stacked[index, ...]
        end = self._ends[index]
        return self._rows[end - self.sizes[index] : end]

    @functools.cached_property
    def stacked(self) -> Any:
        """A view with a row for each array, or `None` if their sizes vary."""
        if np.ptp(self.sizes):
            return None
        shape = [int(self.sizes[0]), *self._rows.shape[1:]] if self._rank else []
        return self.end_to_end().reshape(len(self), *shape)

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        """Only made if the sizes vary: it can be larger than a narrow column."""
        return np.cumsum(self.sizes)

    def end_to_end(self) -> np.ndarray:
        """Returns a view of the arrays, joined along their first axes."""
        return self._rows[: self.sizes.sum()]

    def as_type(self, tensor: fl.TensorType) -> "Joined":
        """Returns the arrays in the dtype of `tensor`, or raises `MismatchError`."""
        inner = self[0].shape[1:]
        for size in (self.sizes.min(), self.sizes.max()):
            shape = (int(size), *inner) if self._rank else ()
            if not structures.fits(shape, tensor):
                raise structures.MismatchError(tensor, f"the shape {shape}")
        if tensor.dtype == self._rows.dtype:
            return self
        if structures.has_text(tensor):
            raise structures.MismatchError(tensor, "numbers")
        rows = columns.aligned_empty(self._rows.shape, tensor.dtype)
        old, new, step = self._rows.ravel(), rows.ravel(), CHUNK_BYTES // rows.itemsize
        flat = fl.TensorType(tensor.dtype, [None])
        for i in range(0, len(old) or 1, step):  # An empty one must convert too.
            new[i : i + step] = structures.to_tensor(old[i : i + step], flat)
        return Joined(rows, self.sizes, self._rank)

    @functools.cached_property
    def has_fractions(self) -> bool:
        """Whether any value is not a whole number."""
        if self._rows.dtype.kind != "f":
            return False
        values = self.end_to_end().reshape(-1)
        chunks = np.array_split(values, len(values) // 2**20 + 1)
        return any((x != np.floor(x)).any() for x in chunks)

    def measure(self) -> Measured:
        """As `columns.measure` of the arrays' shapes."""
        first = self.sizes if self.stacked is None else int(self.sizes[0])
        return [first, *self._rows.shape[1:]] if self._rank else []

    def column(self, axes: columns.Axes) -> columns.Column:
        """Returns the arrays as a column, without copying them."""
        fixed = (None,) * len(axes)
        if axes and isinstance(dim := axes[0], padding.Dim):
            offsets = (self._ends - self.sizes).astype(np.int32)
            sizes, dims = (self.sizes, *fixed[1:]), (dim, *fixed[1:])
            return columns.Column(self._rows, offsets, sizes, dims)
        return columns.Column(self.stacked, None, fixed, fixed)


class PerClient(abc.ABC):
    """A tensor or a sequence for each client."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def member(self, client: int) -> FlatValue:
        """Returns one client's value: an array or a `Listed`."""

    @abc.abstractmethod
    def select(self, clients: np.ndarray) -> "PerClient":
        """Returns some clients' values, without copying their arrays."""

    def to_host(self, type_spec: fl.Type) -> "HostData":
        """Returns the data of exactly these clients, in the host's memory."""
        return HostData.of(type_spec, members(self, len(self)))

    @property
    def lengths(self) -> np.ndarray | None:
        """The length of each client's sequence, where it is known on the host."""
        return None


# What a variable of a plan holds: one value, or one for each client.
PlanValue = FlatValue | PerClient


class HostData(PerClient):
    """Arrays on the host, in `parts`.

    A tensor has one part, with an array for each client, and no `lengths`. A sequence
    has a part for each tensor of its elements, which lists the first client's arrays,
    then the second's, and so on.
    """

    def __init__(
        self,
        type_spec: fl.Type,
        parts: Sequence[Sequence[Any]],
        lengths: np.ndarray | None,
        shapes: Sequence[Shapes | None] | None = None,
    ) -> None:
        self.type_spec, self.parts, self._lengths = type_spec, parts, lengths
        # For each part, its arrays' shapes if they have been listed already.
        self.shapes = shapes or [None] * len(parts)

    @classmethod
    def of(
        cls, type_spec: fl.Type, members: Sequence[Any], copy: bool = True
    ) -> "HostData":
        """Gathers a flat value of each client. Without `copy`, they may be traced."""
        if isinstance(type_spec, fl.TensorType):
            return cls(
                type_spec, [list(map(np.array, members)) if copy else members], None
            )
        elements = [element for member in members for element in member.elements]
        parts = [
            [host_copy(element[i]) if copy else element[i] for element in elements]
            for i in range(len(structures.flat_types(type_spec.element)))
        ]
        lengths = np.array([len(member.elements) for member in members], np.int32)
        return cls(type_spec, parts, lengths)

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
    def measured(self) -> list[Measured]:
        """The sizes of each part's arrays. Raises if no buffer could hold them."""
        if any(isinstance(part[0], Listed) for part in self.parts):
            raise errors.NotCompilableError("it takes a sequence of sequences")
        if any(structures.is_text(part[0]) for part in self.parts):
            raise errors.NotCompilableError(TAKES_STRINGS)
        return [
            part.measure()
            if isinstance(part, Joined)
            else columns.measure(shapes or [array.shape for array in part])
            for part, shapes in zip(self.parts, self.shapes, strict=True)
        ]

    def as_columns(self, axes: Sequence[columns.Axes]) -> tuple[columns.Column, ...]:
        """Returns the parts as columns if they lie in such already, else `()`."""
        joined = [part for part in self.parts if isinstance(part, Joined)]
        whole = len(joined) == len(self.parts)
        return tuple(map(Joined.column, joined, axes)) if whole else ()

    def to_host(self, type_spec: fl.Type) -> "HostData":
        return self

    def member(self, client: int) -> FlatValue:
        if self._lengths is None:
            return self.parts[0][client]
        start = self.starts[client]
        indices = range(start, start + self._lengths[client])
        return Listed(tuple(part[i] for part in self.parts) for i in indices)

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

    def member(self, client: int) -> FlatValue:
        return self.population_data.member(self.clients[client])

    def select(self, clients: np.ndarray) -> "CohortView":
        return CohortView(self.population_data, self.clients[clients])

    def to_host(self, type_spec: fl.Type) -> HostData:
        return self.population_data.select(self.clients)

    @property
    def lengths(self) -> np.ndarray | None:
        lengths = self.population_data.lengths
        return None if lengths is None else lengths[self.clients]


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceData(PerClient):
    """A flat value in its pytree form, whose arrays have a row for each client."""

    value: PyTree
    places: np.ndarray  # The row of each client. Other rows are spare.

    def __len__(self) -> int:
        return len(self.places)

    def select(self, clients: np.ndarray) -> "DeviceData":
        return DeviceData(self.value, self.places[clients])

    def block_until_ready(self) -> None:
        """Waits for the devices. `jax.block_until_ready` calls this."""
        jax.block_until_ready(self.value)

    @functools.cached_property
    def _fetched(self) -> PyTree:
        return jax.tree.map(multihost.fetch, self.value)

    def member(self, client: int) -> FlatValue:
        place = self.places[client]
        return pytrees.to_host(jax.tree.map(lambda x: x[place, ...], self._fetched))


def members(value: PlanValue, count: int) -> list[FlatValue]:
    """Lists a flat value for each client, also if they all share one."""
    if isinstance(value, PerClient):
        return [value.member(client) for client in range(count)]
    return [value] * count


def to_host(value: PlanValue, type_spec: fl.Type, count: int) -> HostData:
    """As `PerClient.to_host`, also if all `count` clients share one value."""
    if isinstance(value, PerClient):
        return value.to_host(type_spec)
    return HostData.of(type_spec, [value] * count)


def host_copy(value: Any) -> Any:
    """Returns a copy on the host, which its source can no longer change."""
    if isinstance(value, Listed):
        return value.restructure(lambda element: tuple(map(host_copy, element)))
    if structures.is_text(value):
        return value.copy()
    copy = columns.aligned_empty(np.shape(value), value.dtype)
    copy[...] = value
    return copy
