"""`Dataset.shuffle`: a sliding buffer, drawn from with TensorFlow's random numbers."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects, sequences
from tff_xla._src.sequences import columns
from tff_xla._src.tensorflow.datasets import compiled, dataset, streams
from tff_xla._src.tensorflow.random import philox
from tff_xla._src.tensorflow.values import resources, tensors

_CHUNK = 256


@jax.jit
def _words(seeds: jax.Array, positions: jax.Array) -> jax.Array:
    """Returns the words at `positions` of the stream of two seeds, as four words."""
    counter = [(positions >> 2).astype(np.uint32), philox.ZERO, *seeds[2:]]
    block = philox.block(philox.Stream(list(seeds[:2]), counter))
    return lax.select_n((positions & 3).astype(np.int32), *block)


def _seeder(seed: Any, seed2: Any, reshuffle: bool) -> Callable[[], Any]:
    """Gives each iteration its seeds. Seeds that are both 0 ask for random ones."""
    xp, given = tensors.namespace(seed, seed2)
    seeds = xp.stack(philox.split(*given))
    if xp is jnp or not seeds.any():
        seeds = jnp.where(seeds.any(), seeds, effects.fresh_bits())
    iterations = resources.allocate(np.array(0, np.int32))

    def next_seeds() -> Any:
        if not reshuffle:
            return seeds
        xp, (count,) = tensors.namespace(
            resources.current().get(iterations, np.int32(0))
        )
        resources.write(iterations, xp.asarray(count + 1, np.int32))
        pair = _words(seeds, 2 * count + xp.arange(2, dtype=np.int32))
        return jnp.stack(philox.split(*pair))

    return next_seeds


def _word_stream(seeds: np.ndarray) -> Iterator[int]:
    for start in itertools.count(0, _CHUNK):
        yield from _words(seeds, start + np.arange(_CHUNK)).tolist()


def numbers(seed: Any, seed2: Any, redraw: bool) -> dataset.Dataset:
    """Returns the endless dataset of `Dataset.random`."""
    next_seeds = _seeder(seed, seed2, redraw)

    def indexed() -> sequences.Indexed:
        seeds = next_seeds()
        return sequences.Indexed(
            compiled.ENDLESS, None, lambda i: (_words(seeds, i).astype(np.int64),)
        )

    return dataset.Dataset(
        indexed,
        lambda: ([np.array(n, np.int64)] for n in _word_stream(next_seeds())),
        cardinality=dataset.Cardinality.INFINITE,
        volatile=redraw,
    )


def shuffle(
    source: dataset.Dataset, size: Any, seed: Any, seed2: Any, reshuffle: bool
) -> dataset.Dataset:
    """Returns the shuffled dataset."""
    next_seeds = _seeder(seed, seed2, reshuffle)
    return source.derive(
        lambda: _compiled(source.indexed(), compiled.narrow(size), next_seeds()),
        lambda: _streamed(source.stream(), int(size), np.asarray(next_seeds())),
        volatile=source.volatile or reshuffle,
    )


def _compiled(source: sequences.Indexed, size: Any, seeds: Any) -> sequences.Indexed:
    positions = lax.iota(np.int32, source.bounded_capacity())
    left = jnp.maximum(source.length - positions, 1)
    filled = jnp.where(size < 0, left, jnp.minimum(left, size)).astype(np.uint32)
    picks = positions + (_words(seeds, positions) % filled).astype(np.int32)

    def swap(i: Any, order: Any) -> Any:
        pair = jnp.stack([i, columns.row(picks, i)])
        return order.at[pair].set(order[pair[::-1]])

    order = lax.fori_loop(np.int32(0), source.length, swap, positions)
    return sequences.Indexed(
        source.length, source.capacity, lambda i: source.element(columns.row(order, i))
    )


def _streamed(source: streams.Stream, size: int, seeds: np.ndarray) -> streams.Stream:
    words = _word_stream(seeds)
    buffer = list(itertools.islice(source, None if size < 0 else size))
    while buffer:
        pick = next(words) % len(buffer)
        buffer[0], buffer[pick] = buffer[pick], buffer[0]
        yield buffer.pop(0)
        buffer += itertools.islice(source, 1)
