"""`Dataset.shuffle`: a sliding buffer, drawn from with TensorFlow's random numbers."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.datasets import compiled
from tff_xla._src.frontends.tensorflow.datasets.dataset import (
    Cardinality,
    Dataset,
    Stream,
)
from tff_xla._src.frontends.tensorflow.random import philox
from tff_xla._src.frontends.tensorflow.values import Tensor, resources, tensors
from tff_xla._src.passes import effects
from tff_xla._src.values.sequences import Indexed, columns

_CHUNK = 256


@jax.jit
def _words(seeds: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the words at `positions` of the stream of two seeds, as four words."""
    counter = [(positions >> 2).astype(np.uint32), philox.ZERO, *seeds[2:]]
    block = philox.block(philox.Stream(list(seeds[:2]), counter))
    return lax.select_n((positions & 3).astype(np.int32), *block)


class _Restarting:
    """Names the count of a shuffle's iterations, if each `reduce` starts it anew."""


@contextlib.contextmanager
def restarted() -> Iterator[None]:
    """Runs a `reduce` on a copy of its pipeline, as TensorFlow does.

    The copy shares a shuffle's generator only if that is a resource. It is none where
    the shuffle was made outside a `tf.function`, so a seed then gives each one order.
    """
    heap = resources.current()
    counts = {h: x for h, x in heap.items() if isinstance(h.name, _Restarting)}
    heap.update(dict.fromkeys(counts, np.array(0, np.int32)))
    yield
    heap.update(counts)


def _seeder(
    seed: Tensor, seed2: Tensor, reshuffle: bool, shared: bool = True
) -> Callable[[], Array]:
    """Gives each iteration its seeds. Seeds that are both 0 ask for random ones."""
    xp, given = tensors.namespace(seed, seed2)
    seeds = xp.stack(philox.split(*given))
    is_seeded = xp is jnp or seeds.any()
    iterations = resources.Handle(
        _Restarting() if is_seeded and not shared else object()
    )
    resources.write(iterations, np.array(0, np.int32))
    if xp is jnp or not is_seeded:
        seeds = jnp.where(seeds.any(), seeds, effects.fresh_bits())

    def next_seeds() -> Array:
        if not reshuffle:
            return seeds
        xp, (count,) = tensors.namespace(
            resources.current().get(iterations, np.int32(0))
        )
        resources.write(iterations, xp.asarray(count + 1, np.int32))
        pair = _words(seeds, 2 * count + xp.arange(2, dtype=np.int32))
        return jnp.stack(philox.split(*pair))

    return next_seeds


def _word_stream(seeds: Array) -> Iterator[int]:
    for start in itertools.count(0, _CHUNK):
        yield from _words(seeds, start + np.arange(_CHUNK)).tolist()


def numbers(seed: Tensor, seed2: Tensor, redraw: bool) -> Dataset:
    """Returns the endless dataset of `Dataset.random`."""
    next_seeds = _seeder(seed, seed2, redraw)

    def indexed() -> Indexed:
        seeds = next_seeds()
        return Indexed(
            compiled.ENDLESS, None, lambda i: (_words(seeds, i).astype(np.int64),)
        )

    return Dataset(
        indexed,
        lambda: ([np.array(n, np.int64)] for n in _word_stream(next_seeds())),
        cardinality=Cardinality.INFINITE,
        volatile=redraw,
    )


def shuffle(
    source: Dataset,
    size: Tensor,
    seed: Tensor,
    seed2: Tensor,
    reshuffle: bool,
    shared: bool,
) -> Dataset:
    """Returns the shuffled dataset. `shared` says if its generator is a resource."""
    next_seeds = _seeder(seed, seed2, reshuffle, shared)
    return source.derive(
        lambda: _compiled(source.indexed(), compiled.as_count(size), next_seeds()),
        lambda: _streamed(source.stream(), int(tensors.concrete(size)), next_seeds()),
        volatile=source.volatile or reshuffle,
    )


def _compiled(source: Indexed, size: jax.Array, seeds: Array) -> Indexed:
    positions = lax.iota(np.int32, source.bounded_capacity())
    left = jnp.maximum(source.length - positions, 1)
    filled = jnp.where(size < 0, left, jnp.minimum(left, size)).astype(np.uint32)
    picks = positions + (_words(seeds, positions) % filled).astype(np.int32)

    def swap(i: jax.Array, order: jax.Array) -> jax.Array:
        pair = jnp.stack([i, columns.row(picks, i)])
        return order.at[pair].set(order[pair[::-1]])

    order = lax.fori_loop(np.int32(0), source.length, swap, positions)
    return Indexed(
        source.length, source.capacity, lambda i: source.element(columns.row(order, i))
    )


def _streamed(source: Stream, size: int, seeds: Array) -> Stream:
    words = _word_stream(seeds)
    buffer = list(itertools.islice(source, None if size < 0 else size))
    while buffer:
        pick = next(words) % len(buffer)
        buffer[0], buffer[pick] = buffer[pick], buffer[0]
        yield buffer.pop(0)
        buffer += itertools.islice(source, 1)
