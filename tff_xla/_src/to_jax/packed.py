"""The clients' data as pytrees of arrays, which a trace can pick cohorts from."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import lowering, padding, structures
from tff_xla._src.client_data import per_client
from tff_xla._src.packing import buffers
from tff_xla._src.sequences import columns, pytrees
from tff_xla._src.to_jax import dtypes

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Packed:
    """What `tff_xla.pack` returns. Indexing it copies no data."""

    # Each is an array with a row for each client, a `RaggedInput`, or `Unrolled`.
    _flat_values: list[Any]
    _rows: Any  # Those of this cohort; -1 for a position that was out of range.
    _type_spec: fl.Type = dataclasses.field(metadata=_STATIC)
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
        return Packed(
            self._flat_values, rows, self._type_spec, self._in_range and not traced
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chosen:
    """One atom of a `Packed`."""

    flat_value: Any
    rows: Any
    in_range: bool = dataclasses.field(metadata=_STATIC)


def chosen(value: Packed, type_spec: fl.Type, name: str) -> list[Chosen]:
    """Returns the atoms. `name` keeps their sizes apart from other arguments'."""
    if not type_spec.is_assignable_from(value._type_spec):
        raise structures.MismatchError(
            type_spec, f"clients packed as {value._type_spec}"
        )

    def rename(axes: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            dataclasses.replace(axis, name=f"{name}/{axis.name}")
            if isinstance(axis, padding.Dim)
            else axis
            for axis in axes
        )

    def renamed(flat_value: Any) -> Any:
        if not isinstance(flat_value, lowering.RaggedInput):
            return flat_value
        own = tuple(
            dataclasses.replace(c, dims=rename(c.dims)) for c in flat_value.columns
        )
        return dataclasses.replace(
            flat_value, columns=own, axes=rename(flat_value.axes)
        )

    return [
        Chosen(renamed(x), value._rows, value._in_range) for x in value._flat_values
    ]


def of_stacks(stacks: Sequence[Any]) -> Any:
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
    return lowering.RaggedInput(
        own, starts, np.full(count, length, np.int32), length, (), True
    )


def of_lists(value: per_client.HostData, dims: columns.Dims) -> Any:
    """Packs lists of arrays, which may be traced, in sizes that recur."""
    if not value.counts.any():
        return pytrees.Unrolled()
    traced = list(map(dtypes.is_traced, value.parts))
    if any(traced):
        blanks = [[np.broadcast_to(False, x.shape) for x in p] for p in value.parts]
        layout = buffers.Layout(
            per_client.HostData(value.type_spec, blanks, value.lengths), None, dims
        )
    else:
        layout = buffers.Layout(value, None, dims)
    needs = layout.needs()
    own = []
    for column, arrays, used in zip(
        layout.pack(*map(columns.bucket, needs)), value.parts, needs[1:], strict=True
    ):
        column.rows[used:] = 0
        rows = _joined(arrays, column) if any(traced) else dtypes.narrowed(column.rows)
        own.append(dataclasses.replace(column, rows=rows))
    if value.lengths is None and not any(own[0].dims):
        return own[0].rows[: len(value)]
    axes = layout.axes[0] if value.lengths is None else ()
    capacity = columns.bucket(int(value.counts.max()))
    return lowering.RaggedInput(
        tuple(own), layout.starts, value.lengths, capacity, axes, True
    )


def _joined(arrays: Sequence[Any], column: columns.Column) -> Any:
    """Does in a trace what `columns.fill` does on the host."""

    def grown(x: Any, shape: Sequence[int]) -> Any:
        growth = [(0, new - old) for old, new in zip(x.shape, shape, strict=True)]
        return x if x.shape == shape else jnp.pad(x, growth)

    blocks = [x[None] if column.offsets is None else x for x in arrays]
    blocks = [grown(x, (len(x), *column.rows.shape[1:])) for x in blocks]
    return grown(jnp.concatenate(blocks), column.rows.shape)
