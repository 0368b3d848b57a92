"""Packs the arrays of many clients into the columns that a pass reads."""

import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from tff_xla._src.runtime.client_data.per_client import HostData
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.runtime.devices.meshes import Devices
from tff_xla._src.runtime.packing.cohort_bounds import CohortBounds
from tff_xla._src.values.sequences import columns
from tff_xla._src.values.sequences.columns import Column

# Small cohorts vary most, and room for an array's offset and sizes costs a few bytes.
_FEWEST_ARRAYS = 128


class Layout:
    """Where a flat value's arrays would lie, with a buffer for each group of clients.

    With `None` for the groups there is one buffer, in the clients' order.
    """

    def __init__(
        self, value: HostData, groups: Sequence[np.ndarray] | None, dims: columns.Dims
    ) -> None:
        self._data, self._in_order = value, groups is None
        groups = [np.arange(len(value))] if groups is None else groups
        self._indices = [value.indices(group) for group in groups]
        inner = None  # Marks the arrays that are not the last of their sequence.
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
        """Returns how many arrays a buffer holds, then how many rows each column."""
        count = max(map(len, self._indices))
        rows = [
            max(columns.rows_needed(measured, axes, count) for measured in part)
            for part, axes in zip(self._measured, self.axes, strict=True)
        ]
        return [max(count, _FEWEST_ARRAYS), *rows]

    def pack(
        self,
        count: int,
        *rows: int,
        wanted: Sequence[bool] | None = None,
        cleared: bool = False,
    ) -> tuple[Column, ...]:
        """Returns the groups' buffers end to end, in sizes of at least the needs.

        Only the `wanted` groups are filled; the others belong to other hosts. Spare
        rows hold anything, unless they are `cleared`.
        """
        packed, copies = [], len(self._indices)
        for arrays, part, axes, size in zip(
            self._data.parts, self._measured, self.axes, rows, strict=True
        ):
            column = columns.allocate(axes, arrays[0].dtype, count, size, copies)
            if cleared:
                column.rows.fill(0)
            for i, indices in enumerate(self._indices):
                if wanted is not None and not wanted[i]:
                    continue  # Memory that is never written is never mapped.
                share = jax.tree.map(lambda x, i=i: x[i * (len(x) // copies) :], column)
                own = (
                    arrays if self._in_order else [arrays[j] for j in indices.tolist()]
                )
                columns.fill(share, own, part[i])
            packed.append(column)
        return tuple(packed)


@dataclasses.dataclass(frozen=True)
class Resident:
    """The copy of a population's `HostData` on every device, for its `CohortView`s."""

    columns: tuple[Column, ...]
    starts: np.ndarray
    bounds: CohortBounds
    # The columns with the `Dim`s of each input and cohort that they have been used for.
    renamed: dict[Hashable, tuple[Column, ...]] = dataclasses.field(
        default_factory=dict
    )


_residents = weakref.WeakKeyDictionary[HostData, dict[Mesh, Resident | None]]()
_packing = threading.Lock()


def resident(data: HostData, devices: Devices) -> Resident | None:
    """Packs a population's data on first use; `None` if they must stay on the host."""
    with _packing:
        by_mesh = _residents.setdefault(data, {})
        if devices.mesh not in by_mesh:
            by_mesh[devices.mesh] = _upload(data, devices)
        return by_mesh[devices.mesh]


def _upload(data: HostData, devices: Devices) -> Resident | None:
    if not data.counts.any():
        return None
    layout = Layout(data, None, columns.Dims("population"))
    count, *rows = layout.needs()
    size = sum(
        columns.row_bytes(axes, part[0].dtype) * number
        for axes, part, number in zip(layout.axes, data.parts, rows, strict=True)
    )
    if size > devices.storage:
        return None
    sharding = jax.NamedSharding(devices.mesh, jax.P())
    packed = data.as_columns(layout.axes) or layout.pack(count, *rows)
    packed = jax.tree.map(lambda x: multihost.place(x, sharding), packed)
    return Resident(packed, layout.starts, CohortBounds(data, packed))
