"""Sums, products, quotients, powers, rounding and clamping, element by element."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.torch.ops import derivatives
from tff_xla._src.frontends.torch.ops.derivatives import define, passing
from tff_xla._src.frontends.torch.ops.operands import (
    Scalar,
    cast,
    is_float,
    promoting,
)
from tff_xla._src.frontends.torch.ops.registry import pointwise
from tff_xla._src.passes import effects

promoting("mul")(jnp.multiply)
promoting("neg")(operator.neg)
promoting("reciprocal")(jnp.reciprocal)
promoting("sign")(derivatives.sign)
promoting("ceil")(jnp.ceil)
promoting("floor")(jnp.floor)
promoting("trunc")(jnp.trunc)
promoting("nextafter")(define(jnp.nextafter, passing(operator.ne), None))
pointwise("abs")(derivatives.absolute)


def _scaled(x: jax.Array, alpha: Scalar) -> jax.Array:
    alpha = cast(alpha, x.dtype)
    return x if isinstance(alpha, np.generic) and alpha == 1 else jnp.multiply(alpha, x)


@promoting("add")
def _add(x: jax.Array, y: jax.Array, alpha: Scalar = 1) -> jax.Array:
    return jnp.add(x, _scaled(y, alpha))


@promoting("sub")
def _sub(x: jax.Array, y: jax.Array, alpha: Scalar = 1) -> jax.Array:
    return jnp.subtract(x, _scaled(y, alpha))


def _divisor(y: jax.Array) -> jax.Array:
    if jnp.issubdtype(y.dtype, jnp.integer):
        effects.check(y != 0, "An integer is divided by zero in PyTorch code.")
    return y


@promoting("floor_divide")
def _floor_divide(x: jax.Array, y: jax.Array) -> jax.Array:
    x, y = lax.stop_gradient((x, y))
    quotient = jnp.floor_divide(x, _divisor(y))
    return jnp.where(y == 0, jnp.divide(x, y), quotient) if is_float(x) else quotient


def _truncated(x: jax.Array, y: jax.Array) -> jax.Array:
    if is_float(x):
        return jnp.trunc(lax.stop_gradient(jnp.divide(x, y)))
    return lax.div(*jnp.broadcast_arrays(x, _divisor(y)))


@promoting("div")
def _div(x: jax.Array, y: jax.Array, rounding_mode: str | None = None) -> jax.Array:
    modes: dict[str | None, Callable[..., jax.Array]]
    modes = {None: jnp.divide, "floor": _floor_divide, "trunc": _truncated}
    return modes[rounding_mode](x, y)


def _rest(fn: Callable[..., jax.Array], quotient: Callable[..., jax.Array]) -> Any:
    return define(
        lambda x, y: fn(x, _divisor(y)),
        lambda t, *_: t,
        lambda t, _, x, y: -t * quotient(x, y),
    )


promoting("remainder")(_rest(jnp.remainder, _floor_divide))
promoting("fmod")(_rest(jnp.fmod, _truncated))

_real_power = define(
    jnp.power,
    lambda t, _, x, y: t * jnp.where(y == 0, 0, y * x ** (y - 1)),
    lambda t, z, x, y: t * jnp.where((x == 0) & (y >= 0), 0, z * jnp.log(x)),
)


def _integer_power(x: jax.Array, y: jax.Array) -> jax.Array:
    """JAX's reads only six bits of the exponent, and not its sign."""
    power, square = jnp.ones_like(x), jnp.asarray(x)
    for bit in range(jnp.iinfo(y.dtype).bits):
        power, square = jnp.where((y >> bit) & 1, power * square, power), square**2
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, power)


@promoting("pow")
def _pow(x: jax.Array, y: Any) -> jax.Array:
    if isinstance(y, np.generic) and np.isreal(y):
        if y in range(-2 * is_float(x), 9):
            return lax.integer_pow(x, int(y.real))
        if y in (0.5, -0.5):
            return lax.sqrt(x) if y.real > 0 else lax.rsqrt(x)
    return (_integer_power if x.dtype.kind in "iu" else _real_power)(x, y)


@promoting("round")
def _round(x: jax.Array, decimals: int = 0) -> jax.Array:
    if decimals >= 0:
        return jnp.round(x, decimals)
    return jnp.round(x / 10.0**-decimals) * 10.0**-decimals


def _extreme(fn: Callable[..., jax.Array], loses: Callable[..., jax.Array]) -> Any:
    def share(t: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(loses(x, y), 0, jnp.where(x == y, t / 2, t))

    return define(
        fn, lambda t, _, x, y: share(t, x, y), lambda t, _, x, y: share(t, y, x)
    )


promoting("maximum")(_extreme(jnp.maximum, operator.lt))
promoting("minimum")(_extreme(jnp.minimum, operator.gt))
promoting("fmax")(lambda x, y: jnp.where((x >= y) | jnp.isnan(y), x, y))
promoting("fmin")(lambda x, y: jnp.where((x <= y) | jnp.isnan(y), x, y))

_at_least = define(jnp.maximum, passing(operator.ge), passing(operator.lt))
_at_most = define(jnp.minimum, passing(operator.le), passing(operator.gt))
_between = define(
    lambda x, low, high: jnp.minimum(jnp.maximum(x, low), high),
    passing(lambda x, low, high: (x >= low) & (x <= high)),
    passing(lambda x, low, high: (x < low) & (low < high)),
    passing(lambda x, low, high: (x > high) | (high < low)),
)
promoting("clamp_min")(_at_least)
promoting("clamp_max")(_at_most)


@promoting("clamp")
def _clamp(x: jax.Array, low: jax.Array | None, high: jax.Array | None) -> jax.Array:
    if low is None:
        return _at_most(x, high)
    return _at_least(x, low) if high is None else _between(x, low, high)


promoting("copysign")(
    define(jnp.copysign, lambda t, z, x, _: t * jnp.where(x == 0, 0, z / x), None)
)
