"""Numbers that depend on sizes, computed on the host for every size.

Python's integers do not overflow and its floats have 64 bits. A table gets their
results into a program that has neither.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import ArrayLike, DType, Size
from tff_xla._src.passes.padding import symbols

_LARGEST = 2**22


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Has an axis for each symbol, whose first entry is for the value 1.

    The entries are Python objects: numbers, or NumPy arrays of one shape.
    """

    names: tuple[str, ...]
    values: np.ndarray

    def cuts(self) -> dict[str, set[int]]:
        """Returns the values of each symbol at which an entry differs from the last."""
        found = {}
        for axis, name in enumerate(self.names):
            rows = np.moveaxis(self.values, axis, 0).reshape(symbols.bound_of(name), -1)
            if (changes := np.flatnonzero((rows[1:] != rows[:-1]).any(1))).size:
                found[name] = set((changes + 2).tolist())
        return found

    def read(self, value_of: Callable[[str], jax.Array], dtype: DType) -> jax.Array:
        """Returns the entry for the symbols' run-time values, which are int32."""
        with np.errstate(over="ignore"):
            if shape := np.shape(self.values.flat[0]):
                values = np.array(self.values.tolist()).astype(dtype)
            else:
                values = self.values.astype(dtype)
        starts: list[ArrayLike] = [value_of(name) - np.int32(1) for name in self.names]
        window = (1,) * len(starts) + shape
        starts += [np.int32(0)] * len(shape)
        entry = lax.dynamic_slice(values, starts, window, allow_negative_indices=False)
        return lax.reshape(entry, shape)


def fits(names: frozenset[str], entry_size: int = 1) -> bool:
    """Tells whether a table over these symbols is small enough to make."""
    return math.prod(map(symbols.bound_of, names)) * entry_size <= _LARGEST


def of(size: Size) -> Table:
    """Returns all the values of a symbolic size."""
    return Table(_axes(symbols.names_in(size)), symbols.all_values(size))


def apply(fn: Callable[..., object], *operands: object) -> Table:
    """Calls `fn` on each entry of tables and sizes. Other operands are constants."""
    parts = [of(x) if symbols.is_symbolic(x) else x for x in operands]
    entries = [x.values.flat[0] if isinstance(x, Table) else x for x in parts]
    names = _axes(
        frozenset(n for x in parts if isinstance(x, Table) for n in x.names),
        math.prod(np.broadcast_shapes(*(getattr(x, "shape", ()) for x in entries))),
    )

    def spread(x: object) -> np.ndarray:
        if not isinstance(x, Table):
            return np.fromiter([x], object)
        shape = [symbols.bound_of(name) if name in x.names else 1 for name in names]
        return x.values.reshape(shape)

    return Table(names, np.frompyfunc(fn, len(parts), 1)(*map(spread, parts)))


def _axes(names: frozenset[str], entry_size: int = 1) -> tuple[str, ...]:
    if not fits(names, entry_size):
        raise errors.NotCompilableError(
            f"it computes with sizes that have more than {_LARGEST} combinations"
        )
    return tuple(sorted(names))
