"""Distributions that draw until they accept, in the order that TensorFlow does.

Every sample has a stretch of the stream to itself. The arithmetic is in float64.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import PyTree, Shape
from tff_xla._src.frontends.tensorflow.random import distributions, philox
from tff_xla._src.frontends.tensorflow.values import tensors

Sampler = Callable[[Sequence[jax.Array], np.dtype], list[jax.Array]]
Attempt = tuple[jax.Array, jax.Array, PyTree]  # See `_first_accepted`.

_DOUBLE = np.dtype(np.float64)
_STRETCH = philox.BLOCKS_PER_SAMPLE
_SHORT_STRETCH = 42  # For a binomial with a small mean.
_SMALL_MEAN = 10

_compiled = functools.partial(jax.jit, static_argnames="shape")


def _numbers(shape: Shape, rank: int) -> jax.Array:
    """Numbers the samples, parameter by parameter. Those are the last `rank` axes."""
    draws, parameters = shape[: len(shape) - rank], shape[len(shape) - rank :]
    count = tensors.scalar(math.prod(draws), np.uint32)
    within = philox.positions(draws + (1,) * rank)
    return within + jnp.broadcast_to(philox.positions(parameters) * count, shape)


def _pair(stream: philox.Stream, kind: Sampler = distributions.unit) -> list[jax.Array]:
    """Returns a block's two samples, which are used last first."""
    return kind(philox.block(stream), _DOUBLE)[::-1]


def _first_accepted(
    attempt: Callable[..., Attempt], state: PyTree, skip: jax.Array
) -> jax.Array:
    """Repeats `ok, value, state = attempt(i, state)` for all samples but `skip`."""

    def step(carry: PyTree) -> PyTree:
        i, done, kept, state = carry
        ok, value, state = attempt(i, state)
        return i + 1, done | ok, jnp.where(done, kept, value), state

    start = (philox.ZERO, skip, jnp.zeros(skip.shape, _DOUBLE), state)
    return lax.while_loop(lambda carry: ~jnp.all(carry[1]), step, start)[2]


def _arrivals(
    start: philox.Stream,
    gap: Callable[[jax.Array], jax.Array],
    end: jax.Array,
    skip: jax.Array,
) -> jax.Array:
    """Counts the events up to time `end`, if `gap(uniform)` lies between two."""

    def attempt(i: jax.Array, time: jax.Array) -> Attempt:
        u, v = _pair(start.skip(i))
        first = time + gap(u)
        second = first + gap(v)
        return ~(second <= end), 2.0 * i.astype(_DOUBLE) + (first <= end), second

    return _first_accepted(attempt, jnp.zeros(skip.shape, _DOUBLE), skip)


def _transformed(
    start: philox.Stream,
    hat: tuple[jax.Array, ...],
    log_density: Callable[[jax.Array], jax.Array],
    skip: jax.Array,
) -> jax.Array:
    """Hörmann's transformed rejection (1993), whose names the `hat` has."""
    a, b, c, v_r, alpha = hat

    def attempt(i: jax.Array, _: None) -> Attempt:
        u, v = _pair(start.skip(i))
        margin = 0.5 - jnp.abs(u - 0.5)
        k = jnp.floor((2 * a / margin + b) * (u - 0.5) + c)
        below = jnp.log(v * alpha / (a / margin**2 + b)) <= log_density(k)
        return (margin >= 0.07) & (v <= v_r) | below & (k >= 0), k, None

    return _first_accepted(attempt, None, skip)


@_compiled
def poisson(stream: philox.Stream, shape: Shape, rate: jax.Array) -> jax.Array:
    """Returns Poisson numbers."""
    start = stream.skip(_numbers(shape, rate.ndim), _STRETCH)
    rate = jnp.broadcast_to(rate.astype(_DOUBLE), shape)
    small, finite = rate < _SMALL_MEAN, jnp.isfinite(rate)
    few = _arrivals(start, lambda u: -jnp.log(u), rate, ~small)
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    hat = (0.02483 * b - 0.059, b, rate + 0.43, 0.9277 - 3.6224 / (b - 2))
    many = _transformed(
        start,
        (*hat, 1.1239 + 1.1328 / (b - 3.4)),
        lambda k: k * jnp.log(rate) - rate - lax.lgamma(k + 1),
        small | ~finite,
    )
    return jnp.where(small, few, jnp.where(finite, many, rate))


@_compiled
def binomial(
    stream: philox.Stream, shape: Shape, count: jax.Array, chance: jax.Array
) -> jax.Array:
    """Returns binomial numbers."""
    numbers = _numbers(shape, max(count.ndim, chance.ndim))
    rarer = jnp.minimum(chance, 1 - chance)
    small = count * rarer < _SMALL_MEAN
    n, p = (jnp.broadcast_to(x.astype(_DOUBLE), shape) for x in (count, rarer))
    random = (n > 0) & (p > 0) & (n < 2.0**63)
    few = _arrivals(
        stream.skip(numbers, _SHORT_STRETCH),
        lambda u: jnp.ceil(jnp.log(u) / jnp.log1p(-p)),
        n,
        ~(random & small),
    )

    def log_mass(k: jax.Array) -> jax.Array:
        return k * jnp.log(p / (1 - p)) - lax.lgamma(k + 1) - lax.lgamma(n - k + 1)

    spread = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    hat = (0.0248 * b - 0.0873 + 0.01 * p, b, n * p + 0.5, 0.92 - 4.2 / b)
    peak = log_mass(jnp.floor((n + 1) * p))
    many = _transformed(
        stream.skip(numbers, _STRETCH),
        (*hat, (2.83 + 5.1 / b) * spread),
        lambda k: log_mass(k) - peak,
        ~(random & ~small),
    )
    k = jnp.where(jnp.isnan(p) | (n >= 2.0**63), np.nan, few + many)
    return jnp.where(n <= 0, 0, jnp.where(chance > 0.5, n - k, k))


@_compiled
def gamma(stream: philox.Stream, shape: Shape, alpha: jax.Array) -> jax.Array:
    """Returns gamma numbers, by the method of Marsaglia and Tsang (2000)."""
    start = stream.skip(_numbers(shape, alpha.ndim), _STRETCH)
    alpha = jnp.broadcast_to(alpha.astype(_DOUBLE), shape)
    d = alpha + jnp.where(alpha < 1, 2 / 3, -1 / 3)
    valid = (d > 0) & (d < np.inf)

    def take(
        kind: Sampler, blocks: jax.Array, spare: jax.Array, wanted: jax.Array | bool
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the spare sample or, if that is NaN, one of a new pair."""
        first, second = _pair(start.skip(blocks), kind)
        empty = jnp.isnan(spare)
        left = jnp.where(wanted, jnp.where(empty, second, np.nan), spare)
        return jnp.where(empty, first, spare), blocks + (empty & wanted), left

    def attempt(_: jax.Array, state: PyTree) -> Attempt:
        blocks, normals, units = state
        x, blocks, normals = take(distributions.gaussian, blocks, normals, True)
        v = (1 + x / (3 * jnp.sqrt(d))) ** 3
        u, blocks, units = take(distributions.unit, blocks, units, v > 0)
        ok = (u < 1 - 0.0331 * x**4) | (
            jnp.log(u) < x * x / 2 + d * (1 - v + jnp.log(v))
        )
        boost = take(distributions.unit, blocks, units, True)[0] ** (1 / alpha)
        value = d * v * jnp.where(alpha < 1, boost, 1)
        return ok & (v > 0), value, (blocks, normals, units)

    nothing = jnp.full(shape, np.nan, _DOUBLE)
    unused = (jnp.zeros(shape, np.uint32), nothing, nothing)
    found = _first_accepted(attempt, unused, ~valid)
    found = jnp.where(valid, found, np.nan)
    return jnp.where(alpha == 1, -jnp.log1p(-_pair(start)[0]), found)
