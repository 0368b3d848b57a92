"""Arrays of a table's shape, of which only the rows that are asked for are computed."""

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Array, Aval
from tff_xla._src.passes.rows import untouched
from tff_xla._src.passes.rows.lookups import Lookup
from tff_xla._src.passes.rows.touched import NOWHERE, Touched, take
from tff_xla._src.passes.rows.untouched import Untouched


class Rows:
    """Any rows of the tables of one length, with repeats and in any order.

    `replaced` maps the `id` of a buffer to a later version of it, which is read in its
    place. That version must still hold the same for these rows.
    """

    def __init__(
        self, touched: Touched, rows: jax.Array, replaced: Mapping[int, jax.Array] = {}
    ) -> None:
        self._touched, self.rows, self._replaced = touched, rows, replaced
        self._known: dict[Table, jax.Array] = {}

    @functools.cached_property
    def places(self) -> jax.Array:
        return self._touched.find(self.rows)

    def of(self, x: Any) -> jax.Array:
        """Returns these rows of a table, or of an array that broadcasts to one."""
        if not isinstance(x, Table):
            return x if np.shape(x)[:1] in ((), (1,)) else take(x, self.rows)
        if x not in self._known:
            self._known[x] = x.at(self)
        return self._known[x]

    def read(self, buffer: jax.Array) -> jax.Array:
        """Returns what a buffer holds at their places."""
        return take(self._replaced.get(id(buffer), buffer), self.places)

    def written(self, part: jax.Array, write: "Written") -> jax.Array:
        """Applies a scatter to `part`, which has these rows."""
        order = jnp.argsort(self.rows).astype(np.int32)
        ordered = take(self.rows, order)

        def first(rows: jax.Array) -> jax.Array:
            found = take(order, jnp.searchsorted(ordered, rows).astype(np.int32))
            return jnp.where(take(self.rows, found) == rows, found, np.int32(-1))

        return take(write.lookup.apply(part, first(write.rows)), first(self.rows))


class Block(Rows):
    """The rows at consecutive places of the list; beyond its end, arbitrary ones."""

    def __init__(
        self, touched: Touched, start: jax.Array, replaced: Mapping[int, jax.Array] = {}
    ) -> None:
        self._start, self._replaced, self._size = start, replaced, touched.block
        super().__init__(touched, self.read(touched.rows), replaced)
        self.places = start + lax.iota(np.int32, touched.block)
        self.real = self.places < touched.count

    def listed(self) -> jax.Array:
        """Returns the rows, with `NOWHERE` for those beyond the end of the list."""
        return jnp.where(self.real, self.rows, NOWHERE)

    def read(self, buffer: jax.Array) -> jax.Array:
        buffer = self._replaced.get(id(buffer), buffer)
        return lax.dynamic_slice_in_dim(
            buffer, self._start, self._size, allow_negative_indices=False
        )

    def written(self, part: jax.Array, write: "Written") -> jax.Array:
        return write.lookup.apply(part, write.places - self._start)


class Table(abc.ABC):
    """Stands for an array. `untouched` is `None` if nothing is known of those rows."""

    def __init__(
        self, aval: Aval, rest: Untouched | None, operands: Sequence[Any] = ()
    ) -> None:
        self.aval, self.untouched, self.operands = aval, rest, operands
        tables = [x for x in operands if isinstance(x, Table)]
        self.depth: int = 1 + max((x.depth for x in tables), default=0)
        # The scatters that `at` evaluates, in their order.
        self.writes: dict[Written, None] = {w: None for x in tables for w in x.writes}

    @abc.abstractmethod
    def at(self, rows: Rows) -> jax.Array:
        """Computes some rows."""

    @abc.abstractmethod
    def whole(self, touched: Touched, operands: Sequence[Any]) -> jax.Array:
        """Computes the array, from those of its operands."""


class Plain(Table):
    """An array in which all rows are as the untouched ones."""

    untouched: Untouched

    def at(self, rows: Rows) -> jax.Array:
        shape = len(rows.rows), *self.aval.shape[1:]
        return self.untouched.at(rows.rows, shape, self.aval.dtype)

    def whole(self, touched: Touched, operands: Sequence[Any]) -> jax.Array:
        if base := self.untouched.base:
            return base.array
        return lax.broadcast(self.untouched.scalar, self.aval.shape)  # type: ignore[arg-type]


class Stored(Plain):
    """A buffer has the first `count` rows of the list, and all others are untouched."""

    def __init__(
        self, aval: Aval, rest: Untouched, buffer: jax.Array, count: Array
    ) -> None:
        super().__init__(aval, rest)
        self.buffer, self.count = buffer, count

    def at(self, rows: Rows) -> jax.Array:
        stored = rows.places < self.count
        return jaxprs.select(stored, rows.read(self.buffer), super().at(rows))

    def whole(self, touched: Touched, operands: Sequence[Any]) -> jax.Array:
        return self.at(Rows(touched, lax.iota(np.int32, self.aval.shape[0])))


class Mapped(Table):
    """The result of an elementwise equation."""

    def __init__(self, eqn: core.JaxprEqn, operands: Sequence[Any]) -> None:
        rest = untouched.after(eqn, list(map(_untouched, operands)))
        super().__init__(jaxprs.avals(eqn.outvars)[0], rest, operands)
        self.eqn = eqn

    def at(self, rows: Rows) -> jax.Array:
        return jaxprs.bind(self.eqn, list(map(rows.of, self.operands)))[0]

    def whole(self, touched: Touched, operands: Sequence[Any]) -> jax.Array:
        return jaxprs.bind(self.eqn, operands)[0]


class Written(Table):
    """The result of a scatter to `rows`, which are at `places` in the list."""

    def __init__(
        self, table: Table, lookup: Lookup, rows: jax.Array, places: jax.Array
    ) -> None:
        super().__init__(table.aval, table.untouched, [table])
        self.lookup, self.rows, self.places = lookup, rows, places
        self.writes[self] = None

    def at(self, rows: Rows) -> jax.Array:
        return rows.written(rows.of(self.operands[0]), self)

    def whole(self, touched: Touched, operands: Sequence[Any]) -> jax.Array:
        return jaxprs.bind(self.lookup.eqn, [*operands, *self.lookup.operands])[0]


def _untouched(x: Any) -> Untouched | None:
    if isinstance(x, Table):
        return x.untouched
    return Untouched(scalar=lax.reshape(x, ())) if np.size(x) == 1 else None
