"""The list of the rows of a table that one client has touched."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array, PyTree

NOWHERE = np.int32(2**30)  # Neither a row nor a place.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Touched:
    """A list without repeats, in which a row keeps its place.

    A row's entry in `places` counts only if that place names the row, so setting
    `count` to 0 empties the list (Briggs and Torczon, 1993).
    """

    count: jax.Array
    rows: jax.Array  # The row at each place. Its length is a multiple of `block`.
    places: jax.Array  # The place of each row.
    block: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def empty(cls, length: int, block: int) -> Self:
        """Returns the list for a table of `length` rows."""
        rows = jnp.zeros(-(-length // block) * block, np.int32)
        return cls(jnp.int32(0), rows, jnp.zeros(length, np.int32), block)

    def cleared(self) -> Self:
        return dataclasses.replace(self, count=jnp.int32(0))

    def find(self, rows: jax.Array) -> jax.Array:
        """Returns the place of each row, or `NOWHERE`."""
        places = take(self.places, rows)
        listed = (places < self.count) & (take(self.rows, places) == rows)
        return jnp.where(listed, places, NOWHERE)

    def after(self, places: jax.Array) -> Self:
        """Returns the same list, which now seems to depend on places found in it.

        XLA writes in place only if the write depends on all earlier reads. No place is
        negative, so this adds 0, which XLA cannot know.
        """
        return dataclasses.replace(self, count=self.count + places.min(initial=0))

    def with_rows(self, rows: jax.Array) -> Self:
        """Appends those of `rows` that are new, and not `NOWHERE`."""
        # XLA repeats the lookup of a single row at each use, even after the writes
        # below, and copies the whole list to allow that. A second row prevents it.
        if len(rows) == 1:
            rows = jnp.append(rows, NOWHERE)
        new = jnp.where(self.find(rows) == NOWHERE, rows, NOWHERE)
        numbers = lax.iota(np.int32, len(rows))
        # To choose one of a row's repeats, each writes its number and reads it back.
        places = put(self.places, new, numbers)
        chosen = (new != NOWHERE) & (take(places, new) == numbers)
        ends = self.count + jnp.cumsum(chosen, dtype=np.int32)
        return dataclasses.replace(
            self,
            count=ends[-1],
            rows=put(self.rows, jnp.where(chosen, ends - 1, NOWHERE), new),
            places=put(places, jnp.where(chosen, new, NOWHERE), ends - 1),
        )

    def with_all_unless(self, holds: Array) -> Self:
        """Appends every row if `holds` is false."""
        length, size = len(self.places), self.block

        def append(i: jax.Array, self: Self) -> Self:
            rows = i * size + lax.iota(np.int32, size)
            return self.with_rows(jnp.minimum(rows, length - 1))

        # Unlike a `cond`, a loop that does not run copies nothing.
        end = jnp.where(holds, jnp.int32(0), np.int32(len(self.rows) // size))
        return lax.fori_loop(jnp.int32(0), end, append, self)

    def fold(
        self, step: Callable[[PyTree, jax.Array], PyTree], x: PyTree, first: jax.Array
    ) -> tuple[Self, PyTree]:
        """Folds `step(x, start)` over the list's blocks, from the place `first`.

        It also returns the list, as `after` does.
        """
        end, x = lax.while_loop(
            lambda both: both[0] < self.count,
            lambda both: (both[0] + self.block, step(both[1], both[0])),
            (first, x),
        )
        return self.after(end), x


def take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns rows of `x`. For one that is out of range, it returns the nearest."""
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return lax.gather(x, rows[:, None], numbers, (1, *x.shape[1:]), mode="clip")


def put(
    x: jax.Array,
    rows: jax.Array,
    values: jax.Array,
    scatter: Callable[..., jax.Array] = lax.scatter,
) -> jax.Array:
    """Writes rows of `x`, except those that are out of range."""
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    return scatter(x, rows[:, None], values, numbers, mode="drop")
