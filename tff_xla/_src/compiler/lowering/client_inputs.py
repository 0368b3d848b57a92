"""How client values enter a pass.

Each device has the same number of slots, and its clients fill the first of them.
Arrays with an entry for each slot are sharded over the mesh axis `clients`.

An input has two methods: `specs` says how to shard it, and `read` returns the value of
the client in one slot. The classes are pytrees, so their fields may also hold shapes or
`PartitionSpec`s in place of arrays.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from tff_xla._src.base.types import PyTree
from tff_xla._src.compiler.lowering.options import AXIS
from tff_xla._src.passes import padding
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import columns
from tff_xla._src.values.sequences.columns import Axes, Column

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SlotTable:
    """Which client is where."""

    clients: Any  # For each slot, the index of its client.
    counts: Any  # For each device, the number of its clients.
    places: Any  # For each client, its slot. Only where values are stacked.
    # If given, a stack is padded along it, and so is `places`, with -1.
    cohort: padding.Dim | None = dataclasses.field(default=None, metadata=_STATIC)

    def specs(self) -> "SlotTable":
        places = None if self.places is None else P()
        return SlotTable(P(AXIS), P(AXIS), places, self.cohort)

    def padded(self, cohort: padding.Dim) -> "SlotTable":
        """Returns a table whose layout serves all the sizes of `cohort`."""
        places = np.full(cohort.bound, -1, np.int32)
        places[: len(self.places)] = self.places
        return SlotTable(self.clients, self.counts, places, cohort)

    def as_stack(self, rows: jax.Array) -> PyTree:
        """Takes a row for each of `places`, and hides those of no client."""
        if self.cohort is None:
            return rows
        size, fixed = (
            jnp.sum(self.places >= 0, dtype=np.int32),
            [None] * (rows.ndim - 1),
        )
        return padding.Padded(rows, (size, *fixed), (self.cohort, *fixed))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedInput:
    """Tensors or sequences in columns, and for each slot where its client's begin."""

    columns: tuple[Column, ...]
    starts: Any
    lengths: Any  # `None` for tensors.
    capacity: int = dataclasses.field(metadata=_STATIC)  # Bounds the `lengths`.
    axes: Axes = dataclasses.field(metadata=_STATIC)  # Of a tensor.
    # Whether each device has all of the columns, and not only its own clients' part.
    replicated: bool = dataclasses.field(metadata=_STATIC)
    # Whether each length is the `capacity`. A chunk's clients then step together.
    one_length: bool = dataclasses.field(default=False, metadata=_STATIC)
    # Those that suffice for most clients, the largest first; see `short_clients`.
    smaller_capacities: tuple[int, ...] = dataclasses.field(
        default=(), metadata=_STATIC
    )
    # See `padding.with_passes`. Only a population's is given: a cohort's own would
    # change from call to call, and each value needs a program.
    mean_size: int = dataclasses.field(default=0, metadata=_STATIC)

    def smaller(self) -> "RaggedInput":
        """Returns it for the clients that fit the next capacity."""
        capacity, *rest = self.smaller_capacities
        return dataclasses.replace(self, capacity=capacity, smaller_capacities=(*rest,))

    def specs(self) -> "RaggedInput":
        by_slot = jax.tree.map(lambda _: P(AXIS), self)
        if not self.replicated:
            return by_slot
        whole = jax.tree.map(lambda _: P(), self.columns)
        return dataclasses.replace(by_slot, columns=whole)

    def read(self, slot: jax.Array | int) -> PyTree:
        start = columns.row(self.starts, slot)
        if self.lengths is None:
            return _fit(self.columns[0].read(start), self.axes)
        length = self.capacity if self.one_length else columns.row(self.lengths, slot)
        # In a chunk, a client that has finished goes on with its last element.
        last = jnp.maximum(length - 1, np.int32(0))

        def element(i: jax.Array) -> PyTree:
            index = start + jnp.minimum(i, last)
            return tuple(column.read(index) for column in self.columns)

        return sequences.close(sequences.Indexed(length, self.capacity, element))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedInput:
    """A pytree whose arrays have a row for each slot, as a pass leaves it."""

    value: PyTree
    axes: Axes | None = dataclasses.field(default=None, metadata=_STATIC)

    def specs(self) -> "StackedInput":
        return jax.tree.map(lambda _: P(AXIS), self)

    def read(self, slot: jax.Array | int) -> PyTree:
        value = jax.tree.map(lambda array: columns.row(array, slot), self.value)
        return value if self.axes is None else _fit(value, self.axes)


def _fit(value: PyTree, axes: Axes) -> PyTree:
    """Gives a tensor that was padded for other clients the axes of this call's."""
    if not padding.is_padded(value):
        return value
    dims = tuple(axis if isinstance(axis, padding.Dim) else None for axis in axes)
    bounds = [axis.bound if isinstance(axis, padding.Dim) else axis for axis in axes]
    growth = [(0, b - n, 0) for b, n in zip(bounds, value.data.shape, strict=True)]
    data = jax.lax.pad(value.data, jnp.zeros((), value.data.dtype), growth)
    if not any(dims):
        return data
    sizes = tuple(dim and size for dim, size in zip(dims, value.sizes, strict=True))
    return padding.Padded(data, sizes, dims)
