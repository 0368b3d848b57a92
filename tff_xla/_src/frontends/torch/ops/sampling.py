"""Random draws. They have PyTorch's distributions, and JAX's generator.

No rule draws 64 bits unasked: JAX cannot lower that once they are switched off again.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax, random

from tff_xla._src.frontends.torch import integers
from tff_xla._src.frontends.torch.ops.operands import (
    Result,
    Scalar,
    widened,
    working_dtype,
)
from tff_xla._src.frontends.torch.ops.registry import rule
from tff_xla._src.passes import effects


@rule("rand.default", "rand_like.default")
def _rand(_: object, *, key: jax.Array, result: Result) -> jax.Array:
    return random.uniform(key, result.shape, result.dtype)


@rule("uniform")
def _uniform(x: jax.Array, low: Scalar, high: Scalar, *, key: jax.Array) -> jax.Array:
    return random.uniform(key, x.shape, x.dtype, low, high)


@rule("randn.default", "randn_like.default")
def _randn(_: object = None, *, key: jax.Array, result: Result) -> jax.Array:
    return random.normal(key, result.shape, working_dtype(result.dtype))


@rule("normal")
def _normal(
    mean: Scalar, std: Scalar, _: object = None, *, key: jax.Array, result: Result
) -> jax.Array:
    effects.check(std >= 0, "PyTorch's `normal` needs a `std` of at least 0.")
    return lax.stop_gradient(mean + std * _randn(key=key, result=result))


@rule("normal_functional")
def _normal_like(_: object, *moments: Scalar, key: jax.Array, result: Result) -> Any:
    return _normal(*moments, key=key, result=result)


@rule("exponential")
def _exponential(x: jax.Array, rate: Scalar, *, key: jax.Array) -> jax.Array:
    dtype = working_dtype(x.dtype)
    # PyTorch never draws 0, so `gumbel_softmax` takes the logarithm.
    least = jnp.finfo(dtype).epsneg
    return jnp.maximum(random.exponential(key, x.shape, dtype), least) / rate


def _integers(key: jax.Array, result: Result, *limits: Scalar) -> jax.Array:
    if not integers.fit([x for x in limits if isinstance(x, int)]):
        raise NotImplementedError("The limits of `randint` must fit into 32 bits.")
    with jax.enable_x64(False):
        return random.randint(key, result.shape, (0, *limits)[-2], limits[-1])


@rule("randint.default", "randint.low")
def _randint(*args: Any, key: jax.Array, result: Result) -> jax.Array:
    return _integers(key, result, *args[:-1])


@rule("randint_like.default", "randint_like.low_dtype")
def _randint_like(_: object, *limits: Scalar, key: jax.Array, result: Result) -> Any:
    return _integers(key, result, *limits)


@rule("randperm.default")
def _randperm(count: Scalar, *, key: jax.Array) -> jax.Array:
    bits = random.bits(key, (2, count), jnp.uint32)  # With 64 bits, ties are rare.
    return lax.sort((*bits, jnp.arange(count)), num_keys=2)[-1]


@rule("bernoulli")
def _bernoulli(x: jax.Array, p: Scalar = None, *, key: jax.Array) -> jax.Array:
    p = x if p is None else p
    effects.check((p >= 0) & (p <= 1), "PyTorch's `bernoulli` needs probabilities.")
    return random.uniform(key, x.shape, jnp.float32) < p


@rule("multinomial")
def _multinomial(
    weights: jax.Array, count: Scalar, replacement: bool, *, key: jax.Array
) -> jax.Array:
    effects.check(
        ((weights >= 0) & (weights < jnp.inf)).all(-1) & (weights > 0).any(-1),
        "PyTorch's `multinomial` needs finite weights of at least 0, and one above.",
    )
    logits = jnp.log(widened(lax.stop_gradient(weights)))
    if replacement:
        shape = *logits.shape[:-1], count, logits.shape[-1]
        scores = logits[..., None, :] + random.gumbel(key, shape, logits.dtype)
        return lax.argmax(scores, logits.ndim, jnp.int32)
    return lax.top_k(logits + random.gumbel(key, logits.shape, logits.dtype), count)[1]


@rule("rrelu_with_noise_functional")
def _rrelu(
    x: jax.Array,
    noise: jax.Array,
    low: float,
    high: float,
    training: bool,
    generator: object,
    *,
    key: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    if generator is not None:
        raise NotImplementedError("A `torch.Generator` is not supported.")
    slopes = _uniform(x, low, high, key=key) if training else (low + high) / 2
    factors = jnp.where(x > 0, 1, slopes)
    return x * factors, factors if training else noise
