"""A sequence as a Python list: the stepwise interpreter's, and the empty one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.passes.padding import Padded
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import base, columns, indexed

_MOST_LISTED = 2**16  # A longer repeat may stand for an endless one.


class Listed(base.Sequence):
    """Holds its elements, each at its true size."""

    def __init__(self, elements: Iterable[PyTree]) -> None:
        self.elements = list(elements)

    @property
    def length(self) -> jax.Array:
        return jnp.asarray(len(self.elements), np.int32)

    def reduce(self, initial: PyTree, fn: Callable[[PyTree, PyTree], PyTree]) -> PyTree:
        state = jax.tree.map(_to_jax, initial)
        return functools.reduce(fn, map(_on_device, self.elements), state)

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Listed":
        return Listed(fn(_on_device(element)) for element in self.elements)

    def restructure(self, fn: Callable[[PyTree], PyTree]) -> "Listed":
        return Listed(map(fn, self.elements))

    def shuffle(self, key: jax.Array) -> base.Sequence:
        if not (count := len(self.elements)):
            return self
        order = base.shuffled_indices(key, count, count)
        if isinstance(order, jax.core.Tracer):
            return self.indexed().shuffle(key)
        return Listed(self.elements[i] for i in np.asarray(order))

    def repeat(self, n: base.Count) -> base.Sequence:
        if isinstance(n, jax.core.Tracer):
            return self.indexed().repeat(n) if self.elements else self
        if n < 0:
            raise ValueError(base.NEGATIVE_REPEAT)
        times = min(np.asarray(n).item(), base.LONGEST)
        count = int(len(self.elements) * times)
        if count > _MOST_LISTED and times == int(times):
            return _Repeated(self, int(times))
        return Listed(itertools.islice(itertools.cycle(self.elements), count))

    def take(self, n: base.Count) -> base.Sequence:
        if isinstance(n, jax.core.Tracer):
            return self.indexed().take(n) if self.elements else self
        return self if n < 0 else Listed(self.elements[: int(n)])

    def batch(self, size: int) -> "Listed":
        size = base.batch_size(size)
        starts = range(0, len(self.elements), size)
        groups = (self.elements[i : i + size] for i in starts)
        return Listed(jax.tree.map(_stack, *group) for group in groups)

    def indexed(self) -> indexed.Indexed:
        """Moves the elements to the device, for code that picks them with a tracer."""
        tree: Any = jax.tree.structure(self.elements[0])
        parts = zip(*map(tree.flatten_up_to, self.elements), strict=True)
        dims = columns.Dims(f"listed/{id(self)}")
        table = tree.unflatten(_pad_and_stack(part, dims) for part in parts)
        count = len(self.elements)
        return indexed.Indexed(
            count, count, lambda i: jax.tree.map(lambda x: columns.row(x, i), table)
        )


@dataclasses.dataclass(eq=False)
class _Repeated(Listed):
    """Puts `map` and `batch` off, so that a later `take` lists only what it needs."""

    source: Listed
    times: int
    then: Callable[[base.Sequence], Any] = lambda sequence: sequence
    rows: int = 1  # How many of the source's elements make one of these.

    @functools.cached_property
    def elements(self) -> list[PyTree]:  # type: ignore[override]
        return self._listed(self.times).elements

    @property
    def length(self) -> jax.Array:
        count = min(len(self.source.elements) * self.times, base.LONGEST)
        return jnp.asarray(-(-count // self.rows), np.int32)

    def map(self, fn: Callable[[PyTree], PyTree]) -> Listed:
        return dataclasses.replace(self, then=lambda s: self.then(s).map(fn))

    def restructure(self, fn: Callable[[PyTree], PyTree]) -> Listed:
        return dataclasses.replace(self, then=lambda s: self.then(s).restructure(fn))

    def batch(self, size: int) -> Listed:
        rows = self.rows * base.batch_size(size)
        return _Repeated(
            self.source, self.times, lambda s: self.then(s).batch(size), rows
        )

    def take(self, n: base.Count) -> base.Sequence:
        if isinstance(n, jax.core.Tracer):
            return self.then(self.source.indexed().repeat(self.times)).take(n)
        if n < 0:
            return self
        needed = -(-int(n) * self.rows // len(self.source.elements))
        return self._listed(min(needed, self.times)).take(n)

    def _listed(self, times: int) -> Listed:
        return self.then(Listed(self.source.elements * times))


def _pad_and_stack(arrays: Sequence[Array], dims: columns.Dims) -> jax.Array | Padded:
    if any(map(structures.is_text, arrays)):
        raise errors.NotCompilableError("it picks from strings inside a JAX loop")
    measured = columns.measure([array.shape for array in arrays])
    axes = dims.axes(measured)
    bounds = [axis if isinstance(axis, int) else axis.bound for axis in axes]

    def pad(x: Array) -> jax.Array:
        widths = [(0, bound - n) for bound, n in zip(bounds, x.shape, strict=True)]
        return jnp.pad(_to_jax(x), widths) if widths else _to_jax(x)

    data = jnp.stack(list(map(pad, arrays)))
    varying = tuple(
        None
        if isinstance(axis, int)
        else dataclasses.replace(axis, only=tuple(np.unique(m).tolist()))
        for axis, m in zip(axes, measured, strict=True)
    )
    sizes = tuple(
        dim and jnp.asarray(m) for dim, m in zip(varying, measured, strict=True)
    )
    return Padded(data, sizes, varying) if any(varying) else data


def _to_jax(x: PyTree) -> PyTree:
    numeric = isinstance(x, np.ndarray | np.generic | int | float | complex)
    if not numeric or structures.is_text(x):
        return x
    return jnp.asarray(x, getattr(x, "dtype", None))


def _on_device(element: PyTree) -> PyTree:
    return jax.tree.map(_to_jax, element)


def _stack(*rows: Array) -> Array:
    if len({np.shape(row) for row in rows}) > 1:
        raise ValueError(base.UNEVEN_BATCH)
    on_host = all(isinstance(row, np.ndarray | np.generic) for row in rows)
    return np.stack(rows) if on_host else jnp.stack(rows)
