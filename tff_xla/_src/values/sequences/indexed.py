"""A sequence on the device: a length, and a function from an index to an element."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import PyTree, Size
from tff_xla._src.passes import batching, effects, padding
from tff_xla._src.values.sequences import base, loops

Element = Callable[[Any], PyTree]  # It takes an int32 scalar.

_serial = itertools.count()  # The last batches of two sequences may differ in size.
_WORTH_BRANCHING = 256  # Elements.
# Capacities up to this one depend on earlier calls, so they must not bound a batch.
LEAST_CAPACITY = 1024


class Indexed(base.Sequence):
    """`element(i)` is a pytree whose arrays may be `Padded`, for `i` below `length`.

    `capacity` is a static bound on `length`, or `None` if there is none.
    """

    def __init__(self, length: base.Count, capacity: Any, element: Element) -> None:
        self._length = jnp.asarray(length, np.int32)
        # A Python int stays one, so that `batch` can tell which sizes occur.
        self._count = length if isinstance(length, int) else self._length
        self.capacity = capacity
        self.element = element

    @property
    def length(self) -> jax.Array:
        return self._length

    @property
    def count(self) -> int | None:
        """The length, if it is known while tracing."""
        return self._count if isinstance(self._count, int) else None

    def reduce(self, initial: PyTree, fn: Callable[[PyTree, PyTree], PyTree]) -> PyTree:
        def step(state: PyTree, i: jax.Array) -> PyTree:
            return padding.call(fn, state, self.element(i))

        return loops.fold(step, initial, self.length, self.capacity)

    def map(self, fn: Callable[[PyTree], PyTree]) -> "Indexed":
        return self.restructure(lambda element: padding.call(fn, element))

    def restructure(self, fn: Callable[[PyTree], PyTree]) -> "Indexed":
        return Indexed(self._count, self.capacity, lambda i: fn(self.element(i)))

    def bounded_capacity(self) -> Any:
        """Returns the capacity, for code that needs a place for each element."""
        if self.capacity is None:
            raise errors.NotCompilableError(
                "it needs all of a sequence whose length has no static bound"
            )
        return jax.core.max_dim(self.capacity, 1)

    def shuffle(self, key: jax.Array) -> "Indexed":
        order = _shuffled(key, self.length, self.bounded_capacity())
        return Indexed(self._count, self.capacity, lambda i: self.element(order[i]))

    def repeat(self, n: base.Count) -> "Indexed":
        effects.check(n >= 0, base.NEGATIVE_REPEAT)
        period, capacity = jnp.maximum(self.length, 1), None
        if not isinstance(n, jax.core.Tracer):
            n = min(max(np.asarray(n).item(), 0), base.LONGEST)
            capacity = None if self.capacity is None else self.capacity * math.ceil(n)
        count = _saturated(self._count, n)
        return Indexed(count, capacity, lambda i: self.element(i % period))

    def take(self, n: base.Count) -> "Indexed":
        capacity = self.capacity
        if not isinstance(n, jax.core.Tracer) and n >= 0:
            n = min(int(n), base.LONGEST)
            capacity = n if capacity is None else jax.core.min_dim(capacity, n)
            if isinstance(self._count, int):
                return Indexed(min(self._count, n), capacity, self.element)
        length = jnp.where(n < 0, self.length, jnp.minimum(self.length, n))
        return Indexed(length, capacity, self.element)

    def batch(self, size: int) -> "Indexed":
        size = base.batch_size(size)
        if self.capacity is not None:  # A larger size means one batch, as this does.
            size = min(size, max(padding.padded_size(self.capacity), LEAST_CAPACITY))
        return self.batch_at_bound(size)

    def batch_at_bound(self, size: int) -> "Indexed":
        """As `batch`, in arrays of `size` rows however short the sequence is."""
        dim = padding.Dim(
            f"batch/{next(_serial):09}", size, only=self._batch_sizes(size)
        )

        def element(i: jax.Array) -> PyTree:
            rows = jnp.clip(self.length - i * size, 1, size).astype(np.int32)
            stacked = self._stack(i * size, rows, size)
            return jax.tree.map(
                lambda x: _with_rows(x, dim, rows), stacked, is_leaf=padding.is_padded
            )

        capacity = None if self.capacity is None else (self.capacity + size - 1) // size
        return Indexed((self._count - 1) // size + 1, capacity, element)

    def _batch_sizes(self, size: int) -> tuple[int, ...]:
        """Returns the sizes that batches can have, if that is not all up to `size`."""
        if isinstance(self._count, int) and self._count > 0:
            return tuple(sorted({min(self._count, size), self._count % size or size}))
        if isinstance(self.capacity, int) and self.capacity < size:
            return tuple(range(1, self.capacity + 1))
        return ()

    def _stack(self, first: base.Count, rows: base.Count, size: int) -> PyTree:
        """Stacks `rows` elements from `first` on, in arrays of `size` rows."""
        traced, consts = jaxprs.trace(self.element, np.int32(0))
        jaxpr = traced.jaxpr
        acts = jaxpr.effects or effects.has_effects(jaxpr) or effects.calls_host(jaxpr)
        if acts or not batching.is_plain(jaxpr):
            return stack(lambda j: traced(consts, first + j), rows, size)
        # The rows past the end repeat the last, so no code runs on garbage.
        offsets = jnp.minimum(jnp.arange(size, dtype=np.int32), rows - 1)
        return jax.vmap(lambda j: traced(consts, first + j))(offsets)


def _saturated(count: int | jax.Array, times: Any) -> base.Count:
    """Returns their product, or the longest length if that is less."""
    if isinstance(count, int) and not isinstance(times, jax.core.Tracer):
        return min(int(count * times), base.LONGEST)
    count, longest = jnp.asarray(count, np.int32), np.int32(base.LONGEST)
    if isinstance(times, int):
        times = np.int32(times)
    elif jnp.issubdtype(jnp.result_type(times), jnp.integer):
        most = min(jnp.iinfo(times.dtype).max, base.LONGEST)
        times = jnp.minimum(times, times.dtype.type(most)).astype(np.int32)
    fits = times <= longest // jnp.maximum(count, np.int32(1))
    return jnp.where(fits, (count * times).astype(np.int32), longest)


def _shuffled(key: jax.Array, length: jax.Array, capacity: Any) -> jax.Array:
    """Most clients are much shorter than the longest, and sort only what they need."""
    if jax.export.is_symbolic_dim(capacity) or capacity < _WORTH_BRANCHING:
        return base.shuffled_indices(key, length, capacity)
    sizes = [capacity // 16, capacity // 4, capacity]

    def within(size: int) -> jax.Array:
        return jnp.pad(base.shuffled_indices(key, length, size), (0, capacity - size))

    index = (length > np.array(sizes[:-1], np.int32)).sum(dtype=np.int32)
    return jax.lax.switch(index, [functools.partial(within, size) for size in sizes])


def stack(element: Element, length: base.Count, capacity: Size) -> PyTree:
    """Evaluates each element once, in order, into arrays of `capacity` rows."""
    traced, consts = jaxprs.trace(element, np.int32(0))

    def step(rows: PyTree, i: jax.Array) -> PyTree:
        return jax.tree.map(lambda a, x: a.at[i].set(x), rows, traced(consts, i))

    empty = jax.tree.map(
        lambda x: jnp.zeros((capacity, *x.shape), x.dtype), traced.out_shape
    )
    return loops.fold(step, empty, length, capacity)


def _with_rows(stacked: PyTree, dim: padding.Dim, rows: jax.Array) -> padding.Padded:
    if not padding.is_padded(stacked):
        rest = (None,) * (stacked.ndim - 1)
        return padding.Padded(stacked, (rows, *rest), (dim, *rest))
    unused = jnp.arange(dim.bound) >= rows
    for sizes in jax.tree.leaves(stacked.sizes):
        effects.check(unused | (sizes == sizes[0]), base.UNEVEN_BATCH)
    inner = jax.tree.map(lambda sizes: sizes[0], stacked.sizes)
    return padding.Padded(stacked.data, (rows, *inner), (dim, *stacked.dims))
