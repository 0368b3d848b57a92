"""Dataset transformations as arithmetic on the indices of a sequence."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects, errors, jaxprs, padding, sequences
from tff_xla._src.padding import symbols
from tff_xla._src.sequences import Indexed, columns, indexed
from tff_xla._src.tensorflow.datasets import dataset
from tff_xla._src.tensorflow.values import tensors, varying_dims

ENDLESS = 2**30  # No loop gets this far, and sums of it still fit an int32.


def make(length: Any, capacity: Any, element: Callable[[Any], Any]) -> Indexed:
    """Returns a sequence whose length is cut off at `ENDLESS`."""
    if isinstance(capacity, int) and capacity >= ENDLESS:
        capacity = None
    return Indexed(jnp.clip(length, 0, ENDLESS), capacity, element)


def wide(x: Any) -> jax.Array:
    """Returns an integer tensor as an int64."""
    return tensors.to_jax(x).astype(np.int64)


def narrow(x: Any) -> jax.Array:
    """Returns a count as an int32, cut off at `ENDLESS`."""
    xp, (x,) = tensors.namespace(x)
    return jnp.asarray(xp.clip(x, -ENDLESS, ENDLESS).astype(np.int32))


def types(sequence: Indexed) -> Any:
    """Returns the shapes and dtypes of an element."""
    return jaxprs.trace(sequence.element, np.int32(0))[0].out_shape


def _times(capacity: Any, factor: Any) -> Any:
    return None if capacity is None or factor is None else capacity * factor


def integers(start: Any, stop: Any, step: Any, dtype: np.dtype) -> Indexed:
    """The numbers of `range(start, stop, step)`."""
    capacity = None
    if tensors.known(step) is not None and all(map(tensors.is_static, (start, stop))):
        first, last, by = map(tensors.size, (start, stop, step))
        capacity = jax.core.max_dim(-((first - last) // by), 0) if by else 0
    start, stop, step = map(wide, (start, stop, step))
    # The span of `enumerate` from a negative number does not fit an int64.
    span = jnp.where(stop > start, stop - start, start - stop).astype(np.uint64)
    count = jnp.minimum((span - 1) // jnp.abs(step).astype(np.uint64) + 1, ENDLESS)
    length = jnp.where(jnp.where(step > 0, stop > start, stop < start), count, 0)
    return make(length, capacity, lambda i: ((start + i * step).astype(dtype),))


def _row(x: Any, i: Any) -> Any:
    data, sizes, dims = varying_dims.unwrap(x)
    if data.shape[0] == 0:
        return varying_dims.wrap(
            jnp.zeros(data.shape[1:], data.dtype), sizes[1:], dims[1:]
        )
    return varying_dims.wrap(columns.row(data, i), sizes[1:], dims[1:])


def _count_rows(element: dataset.Element) -> Any:
    first, *others = (
        jnp.asarray(varying_dims.unwrap(x)[1][0], np.int32) for x in element
    )
    for other in others:
        effects.check(other == first, "All components must have the same first size.")
    return first


def slices(components: dataset.Element) -> Indexed:
    """The rows of the tensors."""
    arrays = dataset.arrays(components)
    return Indexed(
        _count_rows(arrays),
        arrays[0].shape[0],
        lambda i: tuple(_row(x, i) for x in arrays),
    )


def skip(source: Indexed, count: Any) -> Indexed:
    """All but the first `count` elements; none if `count` is negative."""
    n = narrow(count)
    n = jnp.where(n < 0, source.length, jnp.minimum(n, source.length))
    return Indexed(source.length - n, source.capacity, lambda i: source.element(i + n))


def stride(source: Indexed, step: Any, first: Any) -> Indexed:
    """Every `step`th element from `first` on."""
    step, first = narrow(step), narrow(first)
    return make(
        -((first - source.length) // step),
        source.capacity,
        lambda i: source.element(first + i * step),
    )


def repeat(source: Indexed, count: Any) -> Indexed:
    """The same elements `count` times, or forever if that is negative."""
    known, n = tensors.known(count), narrow(count)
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
    lengths: jax.Array, capacity: Any, read: Callable[[Any, Any], Any]
) -> Indexed:
    """Runs of the given lengths, end to end; `read` takes a run and an index in it."""
    sums = jnp.cumsum(lengths, dtype=np.int32)
    ends = lax.cummax(jnp.minimum(sums, ENDLESS))  # Beyond that, the sums may wrap.

    def element(i: Any) -> Any:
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

    def read(epoch: Any, j: Any) -> Any:
        consts = [
            columns.row(stacked[i], epoch) if i in stacked else const
            for i, const in enumerate(first.consts)
        ]
        return first.element(consts, j)

    lengths = jnp.stack([source.length for source in sources])
    return _chain(lengths, _times(first.capacity, len(sources)), read)


def _each(source: Indexed, fn: Callable[[Any], Any]) -> jax.Array:
    """Stacks `fn(element)` for each element, and then zeros."""
    capacity = source.bounded_capacity()
    return indexed.stack(lambda i: fn(source.element(i)), source.length, capacity)


def unbatch(source: Indexed) -> Indexed:
    """The rows of each element."""
    rows = varying_dims.unwrap(types(source)[0])[0].shape[0]
    return _chain(
        _each(source, _count_rows),
        _times(source.capacity, rows),
        lambda i, j: tuple(_row(x, j) for x in source.element(i)),
    )


def flat_map(source: Indexed, expand: dataset.Closure) -> Indexed:
    """The elements of the dataset that each element gives."""
    capacities = []

    def measure(results: list[Any]) -> Any:
        if results[0].volatile or expand.random:
            raise errors.NotCompilableError("the function of a `flat_map` is random")
        inner = results[0].indexed()
        bounded = inner.capacity is not None
        capacities.append(symbols.padded_size(inner.capacity) if bounded else None)
        return inner.length

    def read(i: Any, j: Any) -> Any:
        return expand.pure(source.element(i), lambda ds: ds[0].indexed().element(j))

    lengths = _each(source, lambda element: expand.pure(element, measure))
    longest = None if None in capacities else max(filter(None, capacities), default=0)
    return _chain(lengths, _times(source.capacity, longest), read)


def filtered(source: Indexed, test: dataset.Closure) -> Indexed:
    """The elements that pass the test."""
    keep = _each(source, lambda element: test.pure(element)[0])
    order = lax.sort((~keep, lax.iota(np.int32, keep.shape[0])), is_stable=True)[1]
    return Indexed(
        jnp.sum(keep, dtype=np.int32),
        source.capacity,
        lambda i: source.element(columns.row(order, i)),
    )


def take_while(source: Indexed, test: dataset.Closure) -> Indexed:
    """The elements before the first that fails the test."""

    def passes(i: Any) -> Any:
        inside = lambda: test.pure(source.element(i))[0]  # noqa: E731
        return lax.cond(i < source.length, inside, lambda: np.False_)

    length = lax.while_loop(
        lambda loop: loop[1],
        lambda loop: (loop[0] + 1, passes(loop[0] + 1)),
        (np.int32(0), passes(np.int32(0))),
    )[0]
    return Indexed(length, source.capacity, source.element)


def scan(source: Indexed, step: dataset.Closure, initial: dataset.Element) -> Indexed:
    """The outputs of `step`, whose first results are its next state."""
    state, capacity = dataset.arrays(initial), source.bounded_capacity()

    def advance(state: Any, i: Any) -> Any:
        results = step.pure((*state, *source.element(i)))
        return results[: len(state)], results[len(state) :]

    traced, consts = jaxprs.trace(advance, state, np.int32(0))

    def record(both: Any, i: Any) -> Any:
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
    renamers: dict[object, Any] = collections.defaultdict(varying_dims.renamer)
    length, capacity = sources[0].length, None
    for source in sources:
        length = jnp.minimum(length, source.length)
        if source.capacity is not None:
            least = source.capacity if capacity is None else capacity
            capacity = jax.core.min_dim(least, source.capacity)
    pairs = list(zip(sources, rows, strict=True))
    return Indexed(
        length,
        capacity,
        lambda i: tuple(renamers[key](x) for s, key in pairs for x in s.element(i)),
    )


def concatenate(first: Indexed, second: Indexed) -> Indexed:
    """The elements of one sequence, then of the other."""
    convert = varying_dims.common(types(first), types(second))

    def element(i: Any) -> Any:
        return lax.cond(
            i < first.length,
            lambda: convert(first.element(i)),
            lambda: convert(second.element(i - first.length)),
        )

    bounded = first.capacity is not None and second.capacity is not None
    capacity = first.capacity + second.capacity if bounded else None
    length = first.length + jnp.minimum(second.length, ENDLESS - first.length)
    return make(length, capacity, element)
