"""Random numbers, with TensorFlow's very bits, in all versions of each op.

The versions differ in where their stream comes from, which `seeding.py` settles.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array, Shape
from tff_xla._src.frontends.tensorflow.graph import Node, raw_rule, rule
from tff_xla._src.frontends.tensorflow.random import (
    distributions,
    philox,
    rejection,
    seeding,
)
from tff_xla._src.frontends.tensorflow.values import (
    Handle,
    Tensor,
    resources,
    tensors,
    to_jax,
)
from tff_xla._src.passes import effects

_FLOATS = {
    "RandomUniform": distributions.uniform,
    "StatelessRandomUniform": distributions.uniform,
    "StatelessRandomUniformV2": distributions.uniform,
    "RandomStandardNormal": distributions.normal,
    "StatelessRandomNormal": distributions.normal,
    "StatelessRandomNormalV2": distributions.normal,
    "TruncatedNormal": distributions.truncated_normal,
    "StatelessTruncatedNormal": distributions.truncated_normal,
    "StatelessTruncatedNormalV2": distributions.truncated_normal,
}


def _stream(node: Node, seeds: Sequence[jax.Array], shape: Shape) -> philox.Stream:
    return seeding.stream(node, seeds, math.prod(shape), philox.BLOCKS_PER_SAMPLE)


@seeding.rule(*_FLOATS, dtype=np.dtype(np.float32))
@seeding.rule(
    "StatelessRandomUniformFullInt",
    "StatelessRandomUniformFullIntV2",
    dtype=np.dtype(np.uint64),
)
def _fill(node: Node, shape: jax.Array, *seeds: jax.Array) -> jax.Array:
    sizes, draw = tensors.shape(shape), _FLOATS.get(node.op, distributions.bits)
    return draw(_stream(node, seeds, sizes), sizes, node["dtype"])


@seeding.rule(
    "RandomUniformInt", "StatelessRandomUniformInt", "StatelessRandomUniformIntV2"
)
def _integers(node: Node, shape: jax.Array, *inputs: jax.Array) -> jax.Array:
    *seeds, low, high = inputs
    sizes, unsigned = tensors.shape(shape), np.dtype(f"u{low.dtype.itemsize}")
    if 0 not in sizes:
        effects.check(low < high, "Need minval < maxval")
    bits = distributions.bits(_stream(node, seeds, sizes), sizes, unsigned)
    return low + lax.rem(bits, (high - low).astype(unsigned)).astype(low.dtype)


@seeding.rule("RandomGamma", "StatelessRandomGammaV2", "StatelessRandomGammaV3")
def _gamma(node: Node, shape: jax.Array, *inputs: jax.Array) -> jax.Array:
    *seeds, alpha = inputs
    sizes = tensors.shape(shape) + (() if seeds else alpha.shape)
    samples = rejection.gamma(_stream(node, seeds, sizes), sizes, alpha)
    return samples.astype(alpha.dtype)


@seeding.rule("RandomPoissonV2", "StatelessRandomPoisson", dtype=np.dtype(np.int64))
def _poisson(node: Node, shape: jax.Array, *inputs: jax.Array) -> jax.Array:
    *seeds, rate = inputs
    sizes = tensors.shape(shape) + (() if seeds else rate.shape)
    samples = rejection.poisson(_stream(node, seeds, sizes), sizes, rate)
    return samples.astype(node["dtype"])


@seeding.rule("StatelessRandomBinomial", dtype=np.dtype(np.int64))
def _binomial(
    node: Node, shape: jax.Array, seed: jax.Array, *rest: jax.Array
) -> jax.Array:
    samples = rejection.binomial(
        distributions.scrambled(seed), tensors.shape(shape), *rest
    )
    return samples.astype(node["dtype"])


@seeding.rule("Multinomial", "StatelessMultinomial", output_dtype=np.dtype(np.int64))
def _categorical(
    node: Node, logits: jax.Array, count: jax.Array, *seeds: jax.Array
) -> jax.Array:
    rows, columns = logits.shape[0], tensors.size(count, "the number of samples")
    stream = _stream(node, seeds, (rows, (columns + 3) // 4 * 8))
    # These are the draws of one thread. With several, TensorFlow's own vary.
    draws = distributions.uniform(stream, (rows, columns), np.dtype(np.float64))
    finite, wide = jnp.isfinite(logits), logits.astype(np.float64)
    peak = jnp.max(wide, 1, keepdims=True, initial=-np.inf, where=finite)
    totals = jnp.cumsum(jnp.where(finite, jnp.exp(wide - peak), 0), 1)
    passed = totals[:, None] <= (draws * totals[:, -1:])[..., None]
    return passed.sum(-1, dtype=node["output_dtype"])


@seeding.rule("RandomShuffle", "StatelessShuffle")
def _shuffle(node: Node, x: Array, *seeds: jax.Array) -> Array:
    if x.ndim == 0 or x.shape[0] in (0, 1):
        return x
    count = x.shape[0]
    stream = seeding.stream(node, seeds, (count + 2) // 4)
    if seeds or seeding.has_generator(node):
        order = distributions.permutation(stream, count)
    else:  # Nobody knows which bits to expect, and a sort runs in parallel.
        keys = distributions.bits(stream, (count, 2), np.dtype(np.uint32))
        order = lax.sort((*keys.T, lax.iota(np.int32, count)), num_keys=2)[-1]
    return x[tensors.static(order, "the order") if x.dtype == object else order]


@rule("StatelessRandomGetKeyCounter", outputs=("key", "counter"))
def _key_and_counter(node: Node, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    key, counter = distributions.scrambled(seed)
    halves = philox.join(*counter[:2]), philox.join(*counter[2:])
    return philox.join(*key)[None], jnp.stack(halves)


@rule("StatelessRandomGetKeyCounterAlg", outputs=("key", "counter", "alg"))
def _key_counter_and_algorithm(
    node: Node, seed: jax.Array
) -> tuple[jax.Array, jax.Array, np.int32]:
    return *_key_and_counter(node, seed), seeding.PHILOX


@rule("StatelessRandomGetAlg")
def _algorithm(node: Node) -> np.int32:
    return seeding.PHILOX


@raw_rule("RngReadAndSkip", "RngSkip")
def _skip(
    node: Node, variable: Handle, algorithm: Tensor, count: Tensor
) -> jax.Array | None:
    """Advances a `tf.random.Generator`, whose state is a counter and then a key."""
    seeding.require_philox(algorithm)
    state = to_jax(resources.read(variable))
    blocks = to_jax(count).astype(np.uint64) * philox.BLOCKS_PER_SAMPLE
    words = philox.add(philox.split(*state[:2]), philox.split(blocks))
    counter = philox.join(*words[:2]), philox.join(*words[2:])
    resources.write(variable, state.at[:2].set(jnp.stack(counter).astype(state.dtype)))
    return state[:3] if node.op == "RngReadAndSkip" else None


@rule("NonDeterministicInts", defaults={"dtype": np.dtype(np.int64)})
def _entropy(node: Node, shape: jax.Array) -> jax.Array:
    return distributions.bits(philox.fresh(), tensors.shape(shape), node["dtype"])
