"""The samplers of candidate classes, as sampled softmax and NCE use them.

The learned unigram samplers have no rule: their counts live as long as a session.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.interpreter import dynamic_length
from tff_xla._src.frontends.tensorflow.random import distributions, philox, seeding
from tff_xla._src.frontends.tensorflow.values import varying_dims
from tff_xla._src.passes import effects

# From two words for each draw to classes, and from classes to their probabilities.
Sampler = tuple[
    Callable[[jax.Array, jax.Array], jax.Array], Callable[[jax.Array], jax.Array]
]

_OUTPUTS = ("sampled_candidates", "true_expected_count", "sampled_expected_count")
_BLOCKS_PER_SAMPLE = 512
_DRAWS = 128  # At a time, while looking for distinct classes.


def _uniform(node: Node) -> Sampler:
    size = node["range_max"]
    return (
        lambda low, high: philox.join(low, high) % np.uint64(size),
        lambda classes: jnp.full(classes.shape, 1 / size, np.float32),
    )


def _log_uniform(node: Node) -> Sampler:
    size = node["range_max"]

    def draw(*words: jax.Array) -> jax.Array:
        unit = distributions.unit(words * 2, np.dtype(np.float64))[0]
        return (jnp.exp(unit * np.log1p(size)).astype(np.int64) - 1) % size

    return draw, lambda classes: jnp.log1p(1 / (classes + 1.0)) / np.log1p(size)


def _fixed_unigram(node: Node) -> Sampler:
    if node["vocab_file"] or node["num_shards"] != 1:
        raise NotImplementedError(
            "A unigram sampler with a file or shards has no rule."
        )
    weights = np.array(node["unigrams"], np.float32) ** np.float32(node["distortion"])
    weights = np.concatenate([np.zeros(node["num_reserved_ids"], np.float32), weights])
    if len(weights) != node["range_max"]:
        raise ValueError(f"There are {len(weights)} unigrams for {node['range_max']}.")
    own, others = _aliases(weights)

    def draw(first: jax.Array, second: jax.Array) -> jax.Array:
        unit = distributions.unit([first], np.dtype(np.float32))[0]
        index = (second % np.uint32(len(weights))).astype(np.int64)
        return jnp.where(
            unit < jnp.asarray(own)[index], index, jnp.asarray(others)[index]
        )

    return draw, lambda classes: jnp.asarray(weights / weights.sum())[classes]


def _aliases(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tables of Walker's alias method, paired in TensorFlow's order."""
    shares = weights * np.float32(len(weights)) / weights.sum(dtype=np.float64)
    others = np.arange(len(weights))
    low, high = list(np.flatnonzero(shares < 1)), list(np.flatnonzero(shares >= 1))
    while low and high:
        small, large = low.pop(), high.pop()
        others[small] = large
        shares[large] -= 1 - shares[small]
        (low if shares[large] < 1 else high).append(large)
    return shares.astype(np.float32), others


_SAMPLERS = {
    "FixedUnigramCandidateSampler": _fixed_unigram,
    "LogUniformCandidateSampler": _log_uniform,
    "UniformCandidateSampler": _uniform,
}


@seeding.rule(
    *_SAMPLERS,
    outputs=_OUTPUTS,
    distortion=1.0,
    num_reserved_ids=0,
    num_shards=1,
    unigrams=(),
    vocab_file="",
)
def _sample(node: Node, true: jax.Array) -> tuple[jax.Array, ...]:
    (draw, probability), count = _SAMPLERS[node.op](node), node["num_sampled"]
    if node["unique"] and count > node["range_max"]:
        raise ValueError("Sampler's range is too small.")
    effects.check((true >= 0) & (true < node["range_max"]), "A class is out of range")
    stream = seeding.stream(node, (), count, _BLOCKS_PER_SAMPLE)

    def draws(first: Any, number: int) -> jax.Array:
        words = distributions.bits(stream.skip(first // 2), (number, 2), np.dtype("u4"))
        return draw(*words.T).astype(np.int64)

    sampled, tries = (
        _distinct(draws, count) if node["unique"] else (draws(0, count), count)
    )

    def expected(classes: jax.Array) -> jax.Array:
        p = probability(classes).astype(np.float32)
        seen = -jnp.expm1(jnp.float32(tries) * jnp.log1p(-p))
        return jnp.where(tries == count, p * count, seen)

    return sampled, expected(true), expected(sampled)


def _distinct(draws: Callable[[Any, int], jax.Array], count: int) -> tuple[Any, Any]:
    """Returns the first `count` distinct classes, and how many draws that took."""

    def more(state: Any) -> Any:
        found, size, tries = state
        new = draws(tries, _DRAWS)
        repeats = jnp.tril(new[:, None] == new, -1).any(1) | jnp.isin(new, found)
        sizes = size + jnp.cumsum(~repeats, dtype=np.int32)
        found = found.at[jnp.where(repeats, count, sizes - 1)].set(new, mode="drop")
        used = jnp.minimum(jnp.sum(sizes < count, dtype=np.int32) + 1, _DRAWS)
        return found, sizes[-1], tries + used

    start = jnp.full(count, -1, np.int64), np.int32(0), np.int32(0)
    found, _, tries = lax.while_loop(lambda state: state[1] < count, more, start)
    return found, tries


@rule("AllCandidateSampler", outputs=_OUTPUTS)
def _all(node: Node, true: jax.Array) -> tuple[jax.Array, ...]:
    sampled = jnp.arange(node["num_sampled"], dtype=np.int64)
    return (
        sampled,
        jnp.ones(true.shape, np.float32),
        jnp.ones(sampled.shape, np.float32),
    )


@rule("ComputeAccidentalHits", outputs=("indices", "ids", "weights"))
def _hits(node: Node, true: jax.Array, sampled: jax.Array) -> tuple[Any, ...]:
    places = lax.iota(np.int64, sampled.shape[0])
    ids = jnp.where(true[..., None] == sampled, places, -1).max(-1, initial=-1)
    if isinstance(ids, jax.core.Tracer):
        hits, sizes, dims = varying_dims.unwrap(dynamic_length.where(ids >= 0, None))
    else:
        hits, sizes, dims = varying_dims.unwrap(jnp.argwhere(ids >= 0))
    rows, columns = hits.T
    weights = jnp.full(rows.shape, np.finfo(np.float32).min)
    results = rows.astype(np.int32), ids[rows, columns], weights
    return tuple(varying_dims.wrap(x, sizes[:1], dims[:1]) for x in results)
