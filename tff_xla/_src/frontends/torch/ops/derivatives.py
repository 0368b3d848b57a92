"""Gives a function PyTorch's derivative, where JAX's differs at a tie or a pole.

The formulas are those of `tools/autograd/derivatives.yaml` in PyTorch's source.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from tff_xla._src.passes import extremes

Function = Callable[..., Any]


def define(fn: Function, *terms: Function | None) -> Function:
    """Returns `fn`, whose derivative is the sum of `term(tangent, result, *args)`.

    There is a term for each argument, or `None` if the derivative ignores it.
    """
    custom = jax.custom_jvp(lambda *args: fn(*args))

    def jvp(args: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        y = custom(*args)
        parts = [
            jnp.broadcast_to(term(t, y, *args), y.shape)
            for term, t in zip(terms, tangents, strict=True)
            if term and t is not None and not isinstance(t, SymbolicZero)
        ]
        return y, functools.reduce(operator.add, parts or [jnp.zeros_like(y)])

    custom.defjvp(jvp, symbolic_zeros=True)

    def call(*args: Any) -> jax.Array:
        smooth = jnp.issubdtype(jnp.result_type(args[0]), jnp.floating)
        return custom(*args) if smooth else fn(*args)

    return call


def passing(condition: Function) -> Function:
    """Returns the term of a derivative that is 1 where `condition(*args)`, or 0."""
    return lambda t, _, *args: jnp.where(condition(*args), t, 0)


# For an operand whose derivative looks for the elements that equal the result.
compared = jax.custom_jvp(lambda x: x)
compared.defjvp(lambda xs, tangents: (extremes.stored(xs[0]), tangents[0]))


def sign(x: jax.Array) -> jax.Array:
    """Is 0 for a NaN, unlike JAX's."""
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype) if x.dtype != bool else x


absolute = define(jnp.abs, lambda t, _, x: t * sign(x))
# The root in a norm or a standard deviation, whose derivative is 0 at 0.
root = define(jnp.sqrt, lambda t, y, _: t * jnp.where(y == 0, 0, 0.5 / y))
