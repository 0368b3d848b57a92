"""Sums of tables, over a device's clients and then over the devices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import PyTree
from tff_xla._src.passes.rows.tables import Block, Table
from tff_xla._src.passes.rows.touched import Touched, put, take
from tff_xla._src.passes.rows.untouched import Untouched

_EXCHANGED = 2**11  # Rows, in one collective.


def condition(rest: Untouched) -> jax.Array:
    """Tells whether `add` may leave out untouched rows that are like `rest`."""
    # `with_shares` skips a row whose share is 0, although 0 times an infinity is NaN.
    return rest.base.finite if rest.base else jnp.equal(rest.scalar, 0)  # type: ignore[arg-type]


def no_rows(length: int) -> Touched:
    """Returns the list for a sum that is still zero."""
    return Touched.empty(length, min(length, _EXCHANGED))


def add(
    touched: Touched, table: Table, total: jax.Array, written: Touched | None
) -> tuple[Touched, tuple[jax.Array, Touched | None]]:
    """Adds the touched rows to `total`, and to the list `written` if there is one."""

    def step(both: PyTree, start: jax.Array) -> PyTree:
        (total, written), block = both, Block(touched, start)
        rows, values = block.listed(), block.of(table).astype(total.dtype)
        total = put(total, rows, values, lax.scatter_add)
        return total, written and written.with_rows(rows)

    return touched.fold(step, (total, written), jnp.int32(0))


def add_shares(
    touched: Touched, rest: Untouched, shares: jax.Array
) -> tuple[Touched, jax.Array]:
    """Counts how many times each row of the base remains to be added to a sum.

    It adds to all rows and then restores the touched ones. To look each row up in the
    list would cost more than a narrow table does.
    """

    def restore(new: jax.Array, start: jax.Array) -> jax.Array:
        rows = Block(touched, start).listed()
        return put(new, rows, take(shares, rows))

    share = jnp.asarray(1 if rest.scalar is None else rest.scalar, shares.dtype)
    return touched.fold(restore, shares + share, jnp.int32(0))


def with_shares(total: jax.Array, shares: jax.Array, base: jax.Array) -> jax.Array:
    """Returns a sum with the rows that the clients have left untouched."""
    times = lax.broadcast_in_dim(shares, base.shape, [0])
    return jaxprs.select(shares != 0, total + times * base.astype(total.dtype), total)


class SparseSum(NamedTuple):
    """One device's sum, which is zero outside of the rows that are `written`."""

    total: jax.Array
    written: Touched

    def psum(self, axis: str) -> jax.Array:
        """As `lax.psum(total, axis)`, but it sends only rows that some device wrote."""
        if lax.axis_size(axis) == 1:
            return self.total
        own = self.written

        def join(i: jax.Array, union: Touched) -> Touched:
            rows = Block(own, i * own.block).listed()
            return union.with_rows(lax.all_gather(rows, axis, tiled=True))

        # All devices build the same list, so they call the same collectives.
        blocks = (lax.pmax(own.count, axis) + own.block - 1) // own.block
        union = lax.fori_loop(jnp.int32(0), blocks, join, no_rows(len(self.total)))

        def exchange(total: jax.Array, start: jax.Array) -> jax.Array:
            rows = Block(union, start).listed()
            return put(total, rows, lax.psum(take(total, rows), axis))

        return union.fold(exchange, self.total, jnp.int32(0))[1]
