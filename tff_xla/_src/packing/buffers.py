"""Packs the arrays of many clients into the columns that a pass reads."""

import dataclasses
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src.client_data import per_client
from tff_xla._src.devices import meshes, multihost
from tff_xla._src.sequences import columns


class Layout:
    """How an atom's arrays would lie in one pool for each group of clients.

    With `None` for the groups there is one pool, in the clients' order.
    """

    def __init__(
        self,
        value: per_client.HostData,
        groups: Sequence[np.ndarray] | None,
        dims: columns.Dims,
    ) -> None:
        self._flat_value, self._in_order = value, groups is None
        groups = [np.arange(len(value))] if groups is None else groups
        self._indices = [value.indices(group) for group in groups]
        inner = None
        if value.lengths is not None:
            inner = np.ones(value.lengths.sum(), bool)
            inner[np.cumsum(value.lengths)[value.lengths > 0] - 1] = False
        self.axes = [dims.axes(measured, inner) for measured in value.measured]
        self._measured = [
            [[m if isinstance(m, int) else m[i] for m in part] for i in self._indices]
            for part in value.measured
        ]
        self.starts = np.zeros(len(value), np.int32)
        for group in groups:
            counts = value.counts[group]
            # A client without data points at another's, never at spare room.
            self.starts[group] = np.where(counts, np.cumsum(counts) - counts, 0)

    def needs(self) -> list[int]:
        """Returns how many arrays a pool holds, then how many rows each column."""
        count = max(map(len, self._indices))
        rows = [
            max(columns.rows_needed(measured, axes, count) for measured in part)
            for part, axes in zip(self._measured, self.axes, strict=True)
        ]
        return [count, *rows]

    def pack(
        self, count: int, *rows: int, wanted: Sequence[bool] | None = None
    ) -> tuple[columns.Column, ...]:
        """Returns the pools end to end, in sizes that are at least the needs."""
        packed, copies = [], len(self._indices)
        for arrays, part, axes, size in zip(
            self._flat_value.parts, self._measured, self.axes, rows, strict=True
        ):
            column = columns.allocate(axes, arrays[0].dtype, count, size, copies)
            for i, (indices, measured) in enumerate(
                zip(self._indices, part, strict=True)
            ):
                if wanted is not None and not wanted[i]:
                    continue  # Memory that is never written is never mapped.
                share = jax.tree.map(lambda x, i=i: x[i * (len(x) // copies) :], column)
                own = (
                    arrays if self._in_order else [arrays[j] for j in indices.tolist()]
                )
                columns.fill(share, own, measured)
            packed.append(column)
        return tuple(packed)


@dataclasses.dataclass(frozen=True)
class Resident:
    """One atom of a whole population, on every device."""

    columns: tuple[columns.Column, ...]
    starts: np.ndarray
    longest: int
    renamed: dict[str, Any] = dataclasses.field(default_factory=dict)  # By input.


_residents: weakref.WeakKeyDictionary[per_client.HostData, dict[Any, Resident | None]]
_residents = weakref.WeakKeyDictionary()
_packing = threading.Lock()


def resident(
    population_data: per_client.HostData, devices: meshes.Devices
) -> Resident | None:
    """Packs a population's atom on first use; `None` if it must stay on the host."""
    with _packing:
        by_mesh = _residents.setdefault(population_data, {})
        if devices.mesh not in by_mesh:
            by_mesh[devices.mesh] = _upload(population_data, devices)
        return by_mesh[devices.mesh]


def _upload(
    population_data: per_client.HostData, devices: meshes.Devices
) -> Resident | None:
    if not population_data.counts.any():
        return None
    layout = Layout(population_data, None, columns.Dims("population"))
    count, *rows = layout.needs()
    size = sum(
        columns.row_bytes(axes, part[0].dtype) * number
        for axes, part, number in zip(
            layout.axes, population_data.parts, rows, strict=True
        )
    )
    if size > devices.storage:
        return None
    sharding = jax.NamedSharding(devices.mesh, P())
    parts: Any = population_data.parts
    if all(isinstance(part, per_client.Joined) for part in parts):
        packed = tuple(map(per_client.Joined.column, parts, layout.axes))
    else:
        packed = layout.pack(count, *rows)
    packed = jax.tree.map(lambda x: multihost.place(x, sharding), packed)
    return Resident(packed, layout.starts, int(population_data.counts.max()))
