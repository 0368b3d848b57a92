"""Flat values as pytrees, which is how they pass from one trace to the next.

A sequence holds a Python function, and a string is no JAX array, so neither can be an
argument of `jit` or the carry of a loop. `as_pytree` gives each a form that can, and
`from_pytree` undoes that.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import Array, PyTree, Size
from tff_xla._src.passes import padding
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import columns, indexed, listed

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LazySequence:
    """A sequence that is still lazy: its function, and what that closed over."""

    length: Array
    consts: list[Array]
    element: jaxprs.Traced = dataclasses.field(metadata=_STATIC)
    capacity: int | None = dataclasses.field(metadata=_STATIC)
    count: int | None = dataclasses.field(metadata=_STATIC)  # The length, if static.

    def open(self) -> indexed.Indexed:
        length = self.length if self.count is None else self.count
        return indexed.Indexed(
            length, self.capacity, lambda i: self.element(self.consts, i)
        )


def close(sequence: indexed.Indexed) -> LazySequence:
    """Returns the sequence as a pytree, without evaluating any element."""
    element, consts = jaxprs.trace(sequence.element, np.int32(0))
    return LazySequence(
        sequence.length, consts, element, sequence.capacity, sequence.count
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackedSequence:
    """A sequence whose elements are stacked: one array for each leaf of `tree`."""

    length: Array
    slots: Array  # An empty array with a row for each element that would fit.
    arrays: list[Any]
    tree: Any = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, stacked: PyTree, length: PyTree, capacity: Size) -> "StackedSequence":
        return cls(length, jnp.zeros((capacity, 0), bool), *jax.tree.flatten(stacked))

    def open(self) -> indexed.Indexed:
        # If the table was made in padded code, its own sizes have been padded too.
        stacked = self.tree.unflatten(map(_unpad_rows, self.arrays))
        for part in jax.tree.leaves(stacked, is_leaf=padding.is_padded):
            if padding.is_padded(part) and padding.is_padded(part.data):
                raise errors.NotCompilableError(
                    "a sequence's sizes vary both by client and by element"
                )
        return indexed.Indexed(
            self.length,
            len(_unpad_rows(self.slots)),
            lambda i: jax.tree.map(lambda array: columns.row(array, i), stacked),
        )

    def elements(self) -> list[PyTree]:
        """Lists the elements of a concrete table, each at its true size."""
        arrays = list(map(np.asarray, self.arrays))
        return [
            jax.tree.map(
                lambda x: x.cropped() if padding.is_padded(x) else x,
                self.tree.unflatten(array[i, ...] for array in arrays),
                is_leaf=padding.is_padded,
            )
            for i in range(int(self.length))
        ]


def tabulate(sequence: indexed.Indexed) -> StackedSequence:
    """Evaluates each element once, in order."""
    capacity = sequence.bounded_capacity()
    stacked = indexed.stack(sequence.element, sequence.length, capacity)
    return StackedSequence.of(stacked, sequence.length, capacity)


def _unpad_rows(array: PyTree) -> PyTree:
    """Turns padded rows into spare slots, and other sizes into one for each slot."""
    if not padding.is_padded(array):
        return array
    if not any(array.dims[1:]):
        return array.data
    count = len(array.data)
    sizes = jax.tree.map(lambda size: jnp.full(count, size), array.sizes[1:])
    return padding.Padded(array.data, sizes, array.dims[1:])


# Small constants stay known, so that later computations can use them as shapes.
_LARGEST_KNOWN = 256
_CROPPED_ON_HOST = 2**24  # Bytes. A device would compile a slice for each size.


@jax.tree_util.register_static
class Static:
    """A tensor that is known while tracing. This is the only form strings have."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value
        contents = tuple(value.flat) if structures.is_text(value) else value.tobytes()
        self._key = (value.dtype, value.shape, contents)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unrolled:
    """A sequence whose length is known while tracing, most often to be zero."""

    elements: tuple[tuple[PyTree, ...], ...] = ()


def as_pytree(value: object, *, lazy: bool = False, keep_known: bool = False) -> PyTree:
    """Returns a flat value as a pytree. Unless `lazy`, a sequence is evaluated now."""
    if isinstance(value, indexed.Indexed):
        return close(value) if lazy else tabulate(value)
    if isinstance(value, listed.Listed):
        return Unrolled(tuple(tuple(map(as_pytree, e)) for e in value.elements))
    small = isinstance(value, np.ndarray | np.generic) and value.size <= _LARGEST_KNOWN
    if structures.is_text(value) or (keep_known and small):
        return Static(np.asarray(value))
    return value


def from_pytree(value: PyTree) -> Any:
    """Undoes `as_pytree`."""
    if isinstance(value, Static):
        return value.value
    if isinstance(value, Unrolled):
        return listed.Listed(tuple(map(from_pytree, e)) for e in value.elements)
    if isinstance(value, LazySequence | StackedSequence):
        return value.open()
    return value


def expand(body: Callable[..., PyTree], inputs: Sequence[object]) -> PyTree:
    """Calls `body` on the contents of padded tensors. Sequences pad their own."""
    padded = {i: x for i, x in enumerate(inputs) if padding.is_padded(x)}
    return padding.expand(
        lambda opened: body(*(opened.get(i, x) for i, x in enumerate(inputs))), padded
    )


def to_host(value: PyTree) -> Any:
    """Undoes `as_pytree` for a concrete value, as the stepwise interpreter holds it."""
    if isinstance(value, Static):
        return value.value
    if isinstance(value, Unrolled):
        return listed.Listed(tuple(map(to_host, e)) for e in value.elements)
    if isinstance(value, StackedSequence):
        return listed.Listed(value.elements())
    if not padding.is_padded(value):
        return value
    is_whole = getattr(value.data, "is_fully_replicated", False)
    if is_whole and value.data.nbytes <= _CROPPED_ON_HOST:
        value = dataclasses.replace(value, data=np.asarray(value.data))
    return value.cropped()
