"""The clients' data as pytrees of arrays, which a trace can pick cohorts from."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.lowering import RaggedInput, short_clients
from tff_xla._src.entry_points.to_jax import dtypes
from tff_xla._src.passes import padding
from tff_xla._src.runtime.client_data.per_client import HostData
from tff_xla._src.runtime.packing import buffers
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import columns, pytrees

_STATIC = {"static": True}
T = TypeVar("T")
# One flat value of all the clients. An array has a row for each client, and `Unrolled`
# stands for sequences that are all empty.
PackedValue = Array | RaggedInput | pytrees.Unrolled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chosen:
    """How one flat value of a `Packed` enters a program, which picks the rows."""

    flat_value: PackedValue
    rows: Array
    in_range: bool = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Packed:
    """What `tff_xla.pack` returns. Indexing it copies no data."""

    _flat_values: list[PackedValue]
    _rows: Array  # Those of this cohort; -1 for a position that was out of range.
    _type_spec: fl.Type = dataclasses.field(metadata=_STATIC)
    # Whether no position was traced, so that all are known to be in range.
    _in_range: bool = dataclasses.field(default=True, metadata=_STATIC)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<{len(self)} packed clients of type {self._type_spec}>"

    def __getitem__(self, positions: Any) -> "Packed":
        """Returns the cohort at `positions`, which may be traced, or of a slice."""
        traced = dtypes.is_traced(positions)
        if not traced:
            index = positions if isinstance(positions, slice) else np.asarray(positions)
            positions = np.arange(len(self), dtype=np.int32)[index]
        positions = jnp.asarray(positions)
        if positions.ndim != 1 or not jnp.issubdtype(positions.dtype, jnp.integer):
            raise TypeError(
                "A cohort needs a vector of integer positions, got "
                f"{structures.describe(positions)}."
            )
        rows = jnp.asarray(self._rows).at[positions].get(mode="fill", fill_value=-1)
        in_range = self._in_range and not traced
        return Packed(self._flat_values, rows, self._type_spec, in_range)

    def _chosen(self, member: fl.Type, name: str) -> list[Chosen]:
        """Returns the flat values. `name` keeps their sizes apart from others'."""
        if not member.is_assignable_from(self._type_spec):
            got = f"clients packed as {self._type_spec}"
            raise structures.MismatchError(member, got)
        values = [_renamed(value, name) for value in self._flat_values]
        return [Chosen(value, self._rows, self._in_range) for value in values]


def _renamed(value: PackedValue, prefix: str) -> PackedValue:
    def rename(axes: Sequence[T | padding.Dim]) -> tuple[T | padding.Dim, ...]:
        return tuple(
            dataclasses.replace(axis, name=f"{prefix}/{axis.name}")
            if isinstance(axis, padding.Dim)
            else axis
            for axis in axes
        )

    if not isinstance(value, RaggedInput):
        return value
    own = tuple(dataclasses.replace(c, dims=rename(c.dims)) for c in value.columns)
    return dataclasses.replace(value, columns=own, axes=rename(value.axes))


def of_stacks(stacks: Sequence[Array]) -> PackedValue:
    """Returns the sequences whose arrays have axes for clients and for elements."""
    count, length = stacks[0].shape[:2]
    if not length:
        return pytrees.Unrolled()
    own = tuple(
        columns.Column(x.reshape(count * length, *x.shape[2:]), None, fixed, fixed)
        for x in stacks
        for fixed in [(None,) * (x.ndim - 2)]
    )
    starts = np.arange(count, dtype=np.int32) * length
    return RaggedInput(own, starts, np.full(count, length, np.int32), length, (), True)


def of_lists(value: HostData, dims: columns.Dims) -> PackedValue:
    """Packs lists of arrays, which may be traced, in sizes that recur."""
    if not value.counts.any():
        return pytrees.Unrolled()
    parts, traced = value.parts, any(map(dtypes.is_traced, value.parts))
    if traced:  # The host lays out blanks of the same shapes, and the trace fills in.
        blanks = [[np.broadcast_to(False, x.shape) for x in part] for part in parts]
        value = HostData(value.type_spec, blanks, value.lengths)
    layout = buffers.Layout(value, None, dims)
    needs = layout.needs()
    filled, own = layout.pack(*map(columns.bucket, needs)), []
    for column, arrays, used in zip(filled, parts, needs[1:], strict=True):
        column.rows[used:] = 0
        rows = _joined(arrays, column) if traced else dtypes.canonicalize(column.rows)
        own.append(dataclasses.replace(column, rows=rows))
    if value.lengths is None and not any(own[0].dims):
        return own[0].rows[: len(value)]
    axes = layout.axes[0] if value.lengths is None else ()
    capacity = columns.bucket(int(value.counts.max()))
    smaller = short_clients.capacities(capacity, value.counts.mean(), len(value))
    return RaggedInput(
        tuple(own),
        layout.starts,
        value.lengths,
        capacity,
        axes,
        replicated=True,
        smaller_capacities=smaller,
    )


def _joined(arrays: Sequence[Array], column: columns.Column) -> Array:
    """Does in a trace what `columns.fill` does on the host."""

    def grown(x: Array, shape: Sequence[int]) -> Array:
        growth = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
        return x if x.shape == shape else jnp.pad(x, growth)

    blocks = [x[None] if column.offsets is None else x for x in arrays]
    blocks = [grown(x, (len(x), *column.rows.shape[1:])) for x in blocks]
    return grown(jnp.concatenate(blocks), column.rows.shape)
