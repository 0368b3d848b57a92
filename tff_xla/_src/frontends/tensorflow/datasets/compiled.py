"""Dataset transformations as arithmetic on the indices of a sequence."""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import PyTree, Size
from tff_xla._src.frontends.tensorflow.datasets import dataset
from tff_xla._src.frontends.tensorflow.datasets.dataset import Closure, Dataset, Element
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    tensors,
    to_jax,
    varying_dims,
)
from tff_xla._src.frontends.tensorflow.values.varying_dims import unwrap, wrap
from tff_xla._src.passes import effects, padding
from tff_xla._src.passes.padding import Dim, Padded, symbols
from tff_xla._src.values import sequences
from tff_xla._src.values.sequences import Indexed, columns, indexed

ENDLESS = 2**30  # No loop gets this far, and sums of it still fit an int32.


def make(
    length: jax.Array, capacity: Size | None, element: Callable[[jax.Array], PyTree]
) -> Indexed:
    """Returns a sequence whose length is cut off at `ENDLESS`."""
    if isinstance(capacity, int) and capacity >= ENDLESS:
        capacity = None
    return Indexed(jnp.clip(length, 0, ENDLESS), capacity, element)


def as_int64(x: Tensor) -> jax.Array:
    """Returns an integer tensor as an int64."""
    return to_jax(x).astype(np.int64)


def as_count(x: Tensor) -> jax.Array:
    """Returns a count as an int32, cut off at `ENDLESS`."""
    xp, (x,) = tensors.namespace(x)
    return jnp.asarray(xp.clip(x, -ENDLESS, ENDLESS).astype(np.int32))


def types(sequence: Indexed) -> PyTree:
    """Returns the shapes and dtypes of an element."""
    return jaxprs.trace(sequence.element, np.int32(0))[0].out_shape


def _times(capacity: Size | None, factor: Size | None) -> Size | None:
    return None if capacity is None or factor is None else capacity * factor


def integers(start: Tensor, stop: Tensor, step: Tensor, dtype: np.dtype) -> Indexed:
    """The numbers of `range(start, stop, step)`."""
    capacity = None
    if tensors.known(step) is not None and all(map(tensors.is_static, (start, stop))):
        first, last, by = map(tensors.size, (start, stop, step))
        capacity = jax.core.max_dim(-((first - last) // by), 0) if by else 0
    start, stop, step = map(as_int64, (start, stop, step))
    # The span of `enumerate` from a negative number does not fit an int64.
    span = jnp.where(stop > start, stop - start, start - stop).astype(np.uint64)
    count = jnp.minimum((span - 1) // jnp.abs(step).astype(np.uint64) + 1, ENDLESS)
    length = jnp.where(jnp.where(step > 0, stop > start, stop < start), count, 0)
    return make(length, capacity, lambda i: ((start + i * step).astype(dtype),))


def _row(x: jax.Array | Padded, i: jax.Array) -> jax.Array | Padded:
    data, sizes, dims = unwrap(x)
    if data.shape[0] == 0:
        return wrap(jnp.zeros(data.shape[1:], data.dtype), sizes[1:], dims[1:])
    return wrap(columns.row(data, i), sizes[1:], dims[1:])


def _count_rows(element: Element) -> jax.Array:
    first, *others = (jnp.asarray(unwrap(x)[1][0], np.int32) for x in element)
    for other in others:
        effects.check(other == first, "All components must have the same first size.")
    return first


def slices(components: Element) -> Indexed:
    """The rows of the tensors."""
    arrays = dataset.arrays(components)
    return Indexed(
        _count_rows(arrays),
        arrays[0].shape[0],
        lambda i: tuple(_row(x, i) for x in arrays),
    )


def skip(source: Indexed, count: Tensor) -> Indexed:
    """All but the first `count` elements; none if `count` is negative."""
    n = as_count(count)
    n = jnp.where(n < 0, source.length, jnp.minimum(n, source.length))
    return Indexed(source.length - n, source.capacity, lambda i: source.element(i + n))


def stride(source: Indexed, step: Tensor, first: Tensor) -> Indexed:
    """Every `step`th element from `first` on."""
    step, first = as_count(step), as_count(first)
    return make(
        -((first - source.length) // step),
        source.capacity,
        lambda i: source.element(first + i * step),
    )


def repeat(source: Indexed, count: Tensor) -> Indexed:
    """The same elements `count` times, or forever if that is negative."""
    known, n = tensors.known(count), as_count(count)
    factor = None if known is None or known < 0 else int(known)
    period = jnp.maximum(source.length, 1)
    enough = (ENDLESS - 1) // period + 1
    n = jnp.where(n < 0, enough, jnp.minimum(n, enough))
    return make(
        source.length * n,
        _times(source.capacity, factor),
        lambda i: source.element(i % period),
    )


def _chain(
    lengths: jax.Array,
    capacity: Size | None,
    read: Callable[[jax.Array, jax.Array], PyTree],
) -> Indexed:
    """Runs of the given lengths, end to end; `read` takes a run and an index in it."""
    sums = jnp.cumsum(lengths, dtype=np.int32)
    ends = lax.cummax(jnp.minimum(sums, ENDLESS))  # Beyond that, the sums may wrap.

    def element(i: jax.Array) -> PyTree:
        run = jnp.searchsorted(ends, i, side="right", method="scan_unrolled")
        run = jnp.minimum(run, lengths.shape[0] - 1).astype(np.int32)
        start = columns.row(sums, run) - columns.row(lengths, run)
        return read(run, (i - start).astype(np.int32))

    return make(ends[-1], capacity, element)


def epochs(sources: Sequence[Indexed]) -> Indexed:
    """Iterations of one dataset, end to end. They differ only in their constants."""
    first, *others = closed = list(map(sequences.close, sources))
    if any(str(c.element.jaxpr) != str(first.element.jaxpr) for c in others):
        raise errors.NotCompilableError("the epochs of a repeated dataset differ")
    stacked = {
        i: jnp.stack([c.consts[i] for c in closed])
        for i, const in enumerate(first.consts)
        if any(c.consts[i] is not const for c in others)
    }

    def read(epoch: jax.Array, j: jax.Array) -> PyTree:
        consts = [
            columns.row(stacked[i], epoch) if i in stacked else const
            for i, const in enumerate(first.consts)
        ]
        return first.element(consts, j)

    lengths = jnp.stack([source.length for source in sources])
    return _chain(lengths, _times(first.capacity, len(sources)), read)


def _each(source: Indexed, fn: Callable[[Element], jax.Array]) -> jax.Array:
    """Stacks `fn(element)` for each element, and then zeros."""
    capacity = source.bounded_capacity()
    return indexed.stack(lambda i: fn(source.element(i)), source.length, capacity)


def unbatch(source: Indexed) -> Indexed:
    """The rows of each element."""
    rows = unwrap(types(source)[0])[0].shape[0]
    return _chain(
        _each(source, _count_rows),
        _times(source.capacity, rows),
        lambda i, j: tuple(_row(x, j) for x in source.element(i)),
    )


def flat_map(source: Indexed, expand: Closure) -> Indexed:
    """The elements of the dataset that each element gives."""
    capacities = []

    def measure(results: list[Dataset]) -> jax.Array:
        if results[0].volatile or expand.random:
            raise errors.NotCompilableError("the function of a `flat_map` is random")
        inner = results[0].indexed()
        bound = inner.capacity
        capacities.append(None if bound is None else symbols.padded_size(bound))
        return inner.length

    def read(i: jax.Array, j: jax.Array) -> PyTree:
        return expand.pure(source.element(i), lambda ds: ds[0].indexed().element(j))

    lengths = _each(source, lambda element: expand.pure(element, measure))
    longest = None if None in capacities else max(filter(None, capacities), default=0)
    return _chain(lengths, _times(source.capacity, longest), read)


def filtered(source: Indexed, test: Closure) -> Indexed:
    """The elements that pass the test."""
    keep = _each(source, lambda element: test.pure(element)[0])
    order = lax.sort((~keep, lax.iota(np.int32, keep.shape[0])), is_stable=True)[1]
    return Indexed(
        jnp.sum(keep, dtype=np.int32),
        source.capacity,
        lambda i: source.element(columns.row(order, i)),
    )


def take_while(source: Indexed, test: Closure) -> Indexed:
    """The elements before the first that fails the test."""

    def passes(i: jax.Array | np.int32) -> jax.Array:
        inside = i < source.length
        return lax.cond(
            inside, lambda: test.pure(source.element(i))[0], lambda: np.False_
        )

    length = lax.while_loop(
        lambda loop: loop[1],
        lambda loop: (loop[0] + 1, passes(loop[0] + 1)),
        (np.int32(0), passes(np.int32(0))),
    )[0]
    return Indexed(length, source.capacity, source.element)


def scan(source: Indexed, step: Closure, initial: Element) -> Indexed:
    """The outputs of `step`, whose first results are its next state."""
    state, capacity = dataset.arrays(initial), source.bounded_capacity()

    def advance(state: PyTree, i: jax.Array) -> PyTree:
        results = step.pure((*state, *source.element(i)))
        return results[: len(state)], results[len(state) :]

    traced, consts = jaxprs.trace(advance, state, np.int32(0))

    def record(both: PyTree, i: jax.Array) -> PyTree:
        state, out = traced(consts, both[0], i)
        return state, jax.tree.map(lambda rows, x: rows.at[i].set(x), both[1], out)

    blank = jax.tree.map(
        lambda x: jnp.zeros((capacity, *x.shape), x.dtype), traced.out_shape[1]
    )
    if any(map(padding.is_padded, traced.out_shape[0])):
        raise errors.NotCompilableError("the state of a `scan` changes its shape")
    _, rows = sequences.fold(record, (state, blank), source.length, capacity)
    return Indexed(
        source.length,
        source.capacity,
        lambda i: jax.tree.map(lambda x: columns.row(x, i), rows),
    )


def zipped(sources: Sequence[Indexed], rows: Sequence[object]) -> Indexed:
    """Elements side by side. Sizes are known to agree only where `rows` do."""
    renamers: dict[object, Callable] = collections.defaultdict(varying_dims.renamer)
    length = functools.reduce(jnp.minimum, [source.length for source in sources])
    bounds = [source.capacity for source in sources if source.capacity is not None]
    capacity = functools.reduce(jax.core.min_dim, bounds) if bounds else None
    pairs = list(zip(sources, rows, strict=True))
    return Indexed(
        length,
        capacity,
        lambda i: tuple(renamers[key](x) for s, key in pairs for x in s.element(i)),
    )


def concatenate(first: Indexed, second: Indexed) -> Indexed:
    """The elements of one sequence, then of the other."""
    convert = varying_dims.common(types(first), types(second))

    def element(i: jax.Array) -> PyTree:
        return lax.cond(
            i < first.length,
            lambda: convert(first.element(i)),
            lambda: convert(second.element(i - first.length)),
        )

    a, b = first.capacity, second.capacity
    capacity = None if a is None or b is None else a + b
    length = first.length + jnp.minimum(second.length, ENDLESS - first.length)
    return make(length, capacity, element)


def batch(source: Indexed, size: int, drop_remainder: bool) -> Indexed:
    """Stacks of `size` elements."""
    if not drop_remainder and source.count:
        size = min(size, source.count)
        # If none is short, later code may rely on their size.
        drop_remainder = source.count % size == 0
    if not drop_remainder:
        if isinstance(source.capacity, int):  # A huge size means the whole dataset.
            size = min(size, max(source.capacity, 1))
        return source.batch(size)

    def full(x: Padded) -> jax.Array | Padded:
        return wrap(x.data, x.sizes, (None, *x.dims[1:]))

    batches = source.batch_at_bound(size)
    capacity = None if source.capacity is None else source.capacity // size
    return Indexed(
        (source.count or source.length) // size,
        capacity,
        lambda i: jax.tree.map(full, batches.element(i), is_leaf=padding.is_padded),
    )


def padded_batch(
    source: Indexed,
    batcher: Callable[[Indexed], Indexed],
    shapes: Sequence[Sequence[int]],
    fillers: Sequence[Tensor],
) -> Indexed:
    """Batches of elements filled up to `shapes`, where -1 is the batch's largest."""
    rename = varying_dims.renamer()
    layouts = [
        [dim if n < 0 else None for dim, n in zip(dims, shape, strict=True)]
        for (_, _, dims), shape in zip(map(unwrap, types(source)), shapes, strict=True)
    ]

    def fill(
        x: jax.Array | Padded, shape: Sequence[int], filler: Tensor
    ) -> tuple[jax.Array, list[jax.Array]]:
        data, sizes, _ = unwrap(x)
        sizes = [jnp.asarray(size, np.int32) for size in sizes]
        filler = to_jax(filler)
        for axis, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
            if wanted >= 0:
                effects.check(size <= wanted, "An element exceeds its padded shape.")
            inside = lax.broadcasted_iota(np.int32, data.shape, axis) < size
            data = jnp.where(inside, data, filler)
        room = [old if n < 0 else n for n, old in zip(shape, data.shape, strict=True)]
        return varying_dims.fit(data, room, filler), sizes

    def crop(filled: PyTree, layout: list[Dim | None]) -> jax.Array | Padded:
        data, sizes, dims = unwrap(filled[0])
        largest = [jnp.max(unwrap(size)[0]) for size in filled[1]]
        return rename(wrap(data, [sizes[0], *largest], [dims[0], *layout]))

    batches = batcher(source.restructure(lambda x: list(map(fill, x, shapes, fillers))))
    return batches.restructure(lambda x: tuple(map(crop, x, layouts)))
