"""Sums, products, quotients and powers, element by element."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors
from tff_xla._src.passes import effects
from tff_xla._src.values import structures

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def _is_integer(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def _constant_or(x: jax.Array) -> Array:
    """Prefers a constant's NumPy form, whose checks stay out of the program."""
    origin = tensors.origin(x)
    return origin if isinstance(origin, np.ndarray) else x


def _squared_difference(x: jax.Array, y: jax.Array) -> jax.Array:
    difference = x - y
    return jnp.conj(difference) * difference


_BINARY: dict[str, Binary] = {
    "Mul": jnp.multiply,
    "SquaredDifference": _squared_difference,
    "DivNoNan": lambda x, y: jnp.where(y == 0, 0, rounding.quotient(x, y)),
    "MulNoNan": lambda x, y: jnp.where(y == 0, 0, x * y),
    "Xdivy": lambda x, y: jnp.where(x == 0, 0, rounding.quotient(x, y)),
    "Xlogy": lambda x, y: jnp.where(x == 0, 0, x * jnp.log(y)),
    "Xlog1py": lambda x, y: jnp.where(x == 0, 0, x * jnp.log1p(y)),
    "Atan2": jnp.arctan2,
    "NextAfter": jnp.nextafter,
}


@rule(*_BINARY)
def _binary(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    return rounding.rounded(_BINARY[node.op](x, y))


def _sum(x: jax.Array, y: jax.Array, subtract: bool = False) -> jax.Array:
    total = x - y if subtract else x + y
    origins = [tensors.origin(x), tensors.origin(y)]
    if all(isinstance(origin, jax.Array) for origin in origins):
        return total
    if x.dtype.kind == "f" and not subtract and any(map(_is_zero, origins)):
        return jnp.where(total == 0, 0, total)  # XLA drops the sum, and keeps a -0.
    return rounding.rounded(total)  # XLA would add the constants of two sums first.


def _is_zero(x: Tensor) -> bool:
    return isinstance(x, np.ndarray) and not x.any() and not np.signbit(x).any()


@rule("Add", "AddV2")
def _add(node: Node, x: Any, y: Any) -> Array:
    return np.add(x, y, dtype=object) if structures.is_text(x) else _sum(x, y)


@rule("Sub")
def _subtract(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    return _sum(x, y, subtract=True)


@rule("AddN", "AccumulateNV2")
def _add_n(node: Node, *values: jax.Array) -> jax.Array:
    return functools.reduce(_sum, values)


def _truncated(x: jax.Array, y: jax.Array) -> jax.Array:
    return lax.div(*jnp.broadcast_arrays(x, y))


# For integers, and for other numbers.
_DIVISIONS: dict[str, tuple[Binary, Binary]] = {
    "Div": (_truncated, rounding.quotient),
    "RealDiv": (_truncated, rounding.quotient),
    "TruncateDiv": (_truncated, lambda x, y: jnp.trunc(rounding.quotient(x, y))),
    "FloorDiv": (jnp.floor_divide, lambda x, y: jnp.floor(rounding.quotient(x, y))),
    "FloorMod": (jnp.remainder, jnp.remainder),
    "Mod": (jnp.fmod, jnp.fmod),
    "TruncateMod": (jnp.fmod, jnp.fmod),
}


def _check_each(ok: Array, result: jax.Array, message: str) -> None:
    """Checks an operand only where it is used: an empty result cannot fail."""
    if isinstance(ok, jax.Array) or not np.all(ok):
        effects.check(jnp.broadcast_to(ok, result.shape), message)


@rule(*_DIVISIONS)
def _divide(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    of_integers, of_others = _DIVISIONS[node.op]
    if not _is_integer(x):
        return of_others(x, y)
    result = of_integers(x, y)
    _check_each(_constant_or(y) != 0, result, "Integer division by zero")
    return result


@functools.partial(jax.jit, static_argnames="bits")
def _integer_power(x: jax.Array, y: jax.Array, bits: int) -> jax.Array:
    """Squares and multiplies. `jnp.power` reads only six bits of the exponent."""
    result = jnp.ones(jnp.broadcast_shapes(x.shape, y.shape), x.dtype)
    for bit in range(bits):
        result = jnp.where((y >> bit) & 1 == 1, result * x, result)
        x = x * x
    return result


@rule("Pow")
def _pow(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    if not _is_integer(x):
        return rounding.rounded(jnp.power(x, y))
    exponent = _constant_or(y)
    largest = np.iinfo(y.dtype).max if exponent is y else exponent.max(initial=0)
    result = _integer_power(x, y, int(largest).bit_length())
    message = "Integers to negative integer powers are not allowed"
    _check_each(exponent >= 0, result, message)
    return result


@rule("Cross")
def _cross(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    def term(i: int, j: int) -> jax.Array:
        return rounding.product(jnp.roll(x, -i, -1), jnp.roll(y, -j, -1))

    return term(1, 2) - term(2, 1)
