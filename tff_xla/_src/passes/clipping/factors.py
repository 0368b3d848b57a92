"""Norms and weighted sums of the examples' gradients, from their two factors.

A privacy guarantee rests on the norm. So an example is computed from its factors only
if that is as exact as the plain code. Any other, such as one with a NaN, is multiplied
out in a loop that usually has no steps, and needs the memory of one gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import jaxprs

# A gradient is a sum over positions. If these cancel, so that its squared norm is less
# than this share of the sum of theirs, the factors give that norm with too few digits.
_LEAST_SHARE = 2.0**-4
# If the scaled factors give a smaller sum of squares, underflow may have lowered it.
_LEAST_SQUARE = 2.0**-60


class Factors(NamedTuple):
    """Example `i` has the gradient `tensordot(a[i], b[i], (0, 0))`."""

    a: jax.Array
    b: jax.Array
    a_scale: jax.Array  # A power of two near each example's largest element.
    b_scale: jax.Array
    square: jax.Array  # The squared norm, after the factors are divided by those.
    exact: jax.Array  # Whether `square` is right up to rounding.


class Weights(NamedTuple):
    """What has been done to each example's gradient: a mask, and then a scale."""

    kept: jax.Array
    scale: jax.Array


def measured(a: jax.Array, b: jax.Array) -> tuple[Factors, Weights]:
    """Takes factors of the shapes `[examples, positions, ...]`."""
    (a_scale, a_gram), (b_scale, b_gram) = _gram(a), _gram(b)
    terms = a_gram * b_gram
    square, own = terms.sum((1, 2)), jnp.trace(terms, axis1=1, axis2=2)
    exact = (square >= _LEAST_SHARE * own) & (own >= _LEAST_SQUARE)
    for gram in a_gram, b_gram:  # After the scaling, only zeros have no squares.
        exact |= jnp.trace(gram, axis1=1, axis2=2) == 0
    largest = a_scale * b_scale * _room(a)
    exact &= jnp.isfinite(square) & jnp.isfinite(largest)
    weights = Weights(jnp.ones_like(exact), jnp.ones_like(square))
    return Factors(a, b, a_scale, b_scale, square, exact), weights


def squared_norms(factors: Factors, weights: Weights, precision: Any) -> jax.Array:
    """Returns that of each example's gradient, after its mask and its scale."""
    scale, plain = _scales(factors, weights)

    def step(i: jax.Array, squares: jax.Array) -> jax.Array:
        square = jnp.square(_gradient(factors, weights, i, precision)).sum()
        return lax.dynamic_update_index_in_dim(squares, square, i, 0)

    squares = scale * jnp.where(weights.kept, factors.square, 0) * scale
    return _for_each(plain, step, squares)


def total(
    factors: Factors,
    weights: Weights,
    precision: Any,
    arrange: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Returns the sum over the examples, after `arrange` has moved its elements."""
    scale, plain = _scales(factors, weights)
    a, b = (
        jaxprs.select(weights.kept & ~plain, x / _each(size, x), jnp.zeros_like(x))
        for x, size in ((factors.a, factors.a_scale), (factors.b, factors.b_scale))
    )
    b *= _each(jnp.where(plain, 0, scale), b)
    # With one position the plain code only multiplies, which no accelerator rounds.
    exactly = lax.Precision.HIGHEST if a.shape[1] == 1 else precision
    product = lax.dot_general(a, b, (((0, 1), (0, 1)), ((), ())), exactly)

    def step(i: jax.Array, total: jax.Array) -> jax.Array:
        return total + arrange(_gradient(factors, weights, i, precision))

    return _for_each(plain, step, arrange(product))


def _gram(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each example's scale, and the products of its scaled positions."""
    info, x = jnp.finfo(x.dtype), x.reshape(*x.shape[:2], -1)
    # XLA multiplies by the reciprocal, which must not underflow either.
    peak = jnp.clip(jnp.abs(x).max((1, 2)), info.tiny, 1 / info.tiny)
    bits = lax.bitcast_convert_type(peak, np.dtype(f"int{info.bits}"))
    scale = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, x.dtype)
    x = x / _each(scale, x)
    if x.shape[1] == 1:
        return scale, jnp.square(x).sum(2, keepdims=True)
    return scale, lax.dot_general(x, x, (((2,), (2,)), ((0,), (0,))), "highest")


def _room(a: jax.Array) -> float:
    """Bounds the product of the scaled factors, whose elements are below 4."""
    return 16.0 * a.shape[1]


def _scales(factors: Factors, weights: Weights) -> tuple[jax.Array, jax.Array]:
    """Returns what multiplies the scaled factors, and the examples to multiply out."""
    scale = jnp.where(weights.kept, factors.a_scale * factors.b_scale, 0)
    scale *= weights.scale
    exact = factors.exact & jnp.isfinite(scale * _room(factors.a))
    return scale, weights.kept & ~exact


def _gradient(
    factors: Factors, weights: Weights, i: jax.Array, precision: Any
) -> jax.Array:
    a, b, scale = (
        lax.dynamic_index_in_dim(x, i, keepdims=False)
        for x in (factors.a, factors.b, weights.scale)
    )
    return lax.dot_general(a, b, (((0,), (0,)), ((), ())), precision) * scale


def _for_each(
    chosen: jax.Array,
    step: Callable[[jax.Array, jax.Array], jax.Array],
    initial: jax.Array,
) -> jax.Array:
    """Folds `step(i, x)` over the examples `i` that are `chosen`."""
    count = len(chosen)
    places = lax.iota(np.int32, count)

    def following(i: Any) -> jax.Array:
        return jnp.where(chosen & (places > i), places, count).min()

    return lax.while_loop(
        lambda loop: loop[0] < count,
        lambda loop: (following(loop[0]), step(*loop)),
        (following(-1), initial),
    )[1]


def _each(numbers: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(numbers, like.shape, [0])
