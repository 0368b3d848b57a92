"""Writes the touched rows of tables to their buffers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.passes.rows.tables import Block, Mapped, Rows, Stored, Table, Written
from tff_xla._src.passes.rows.touched import NOWHERE, Touched, put

Buffers = dict[int, jax.Array]


def stored(
    touched: Touched, tables: Mapping[int, Table], buffers: Buffers
) -> tuple[Touched, Buffers]:
    """Writes each table to the buffer of its number; returns the list and those.

    The tables may be computed from what the buffers held before.
    """
    old = {number: buffers[number] for number in tables}
    first, new = _early_rows(touched, tables, old)

    def step(new: Buffers, start: jax.Array) -> Buffers:
        # Reading the old buffers here would make XLA copy them.
        block = Block(touched, start, {id(old[n]): new[n] for n in old})
        parts = lax.optimization_barrier({n: block.of(x) for n, x in tables.items()})
        return {
            n: lax.dynamic_update_slice_in_dim(
                new[n], part, start, 0, allow_negative_indices=False
            )
            for n, part in parts.items()
        }

    return touched.fold(step, new, first)


def _early_rows(
    touched: Touched, tables: Mapping[int, Table], old: Buffers
) -> tuple[jax.Array, Buffers]:
    """Renews the start of the list, if only the rows that scatters name have changed.

    That is so in a step of SGD, which then costs no more late in a client than early.
    Returns the place from which the list remains to be written, and the buffers.
    """
    changes = {n: _change(table, old[n]) for n, table in tables.items()}
    known = [c for n, c in changes.items() if c and tables[n].writes]
    if len(known) < len(tables):
        return jnp.int32(0), old
    end = touched.count
    for change in known:
        end = jnp.minimum(end, change.filled)
        for scalar in change.added:
            end = jnp.where(scalar == 0, end, 0)
    end -= lax.rem(end, np.int32(touched.block))

    def renew(_: jax.Array, new: Buffers) -> Buffers:
        result = {}
        for n, table in tables.items():
            named = jnp.concatenate([write.rows for write in table.writes])
            rows = Rows(touched, named, {id(old[n]): new[n]})
            places = jnp.where(rows.places < end, rows.places, NOWHERE)
            result[n] = put(new[n], places, rows.of(table))
        return result

    # A loop of at most one step, since a `cond` would copy the buffers.
    return end, lax.fori_loop(jnp.int32(0), jnp.minimum(end, 1), renew, old)


class _Change(NamedTuple):
    """How a table differs from its buffer's first `filled` rows, besides its writes."""

    filled: Array
    added: list[Any]  # Scalars that were added to all rows that no write names.


def _change(table: Any, buffer: jax.Array) -> _Change | None:
    if isinstance(table, Stored):
        return _Change(table.count, []) if table.buffer is buffer else None
    if isinstance(table, Written):
        return _change(table.operands[0], buffer)
    name = table.eqn.primitive.name if isinstance(table, Mapped) else None
    if name not in ("add", "add_any", "sub"):
        return None
    for x, term in [table.operands, table.operands[::-1]][: 1 if name == "sub" else 2]:
        if _is_written_scalar(term) and (before := _change(x, buffer)):
            return _Change(before.filled, [*before.added, term.untouched.scalar])
    return None


def _is_written_scalar(table: Any) -> bool:
    """Tells whether a table is one scalar, apart from the rows that its writes name."""
    seen, pending = set(), [table]
    while pending:
        x = pending.pop()
        rest = x.untouched if isinstance(x, Table) else None
        if rest is None or rest.base or isinstance(x, Stored):
            return False
        if x not in seen:
            seen.add(x)
            pending += [y for y in x.operands if isinstance(y, Table)]
    return True
