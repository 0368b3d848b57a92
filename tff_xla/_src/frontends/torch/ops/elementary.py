"""Roots, exponentials, logarithms, trigonometry and special functions."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special

from tff_xla._src.frontends.torch.ops.derivatives import define
from tff_xla._src.frontends.torch.ops.operands import promoting

_IN_NUMPY = """
    acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2 sin
    sinc sinh sqrt tan tanh
"""
for _name in _IN_NUMPY.split():
    promoting(_name)(getattr(jnp, _name))
for _name in ("erf", "erfc", "lgamma", "rsqrt"):
    promoting(_name)(getattr(lax, _name))
promoting("digamma")(
    lambda x: jnp.where(x == 0, lax.stop_gradient(-1 / x), lax.digamma(x))
)
promoting("erfinv")(lax.erf_inv)
promoting("special_log_ndtr")(lambda x: special.log_ndtr(x, series_order=5))
promoting("special_ndtri")(special.ndtri)
promoting("ldexp")(lambda x, y: x * jnp.power(2, y))
promoting("hypot")(
    define(jnp.hypot, lambda t, z, x, _: t * (x / z), lambda t, z, _, y: t * (y / z))
)


def _over_squares(z: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    squares = x * x + y * y
    return jnp.where(squares == 0, 0, z / squares)


promoting("atan2")(
    define(
        jnp.arctan2,
        lambda t, _, x, y: t * _over_squares(y, x, y),
        lambda t, _, x, y: t * _over_squares(-x, x, y),
    )
)


def _log_of_sum(fn: Callable[..., jax.Array], base: float) -> Any:
    return define(
        fn,
        lambda t, _, x, y: t * lax.logistic((x - y) * math.log(base)),
        lambda t, _, x, y: t * lax.logistic((y - x) * math.log(base)),
    )


promoting("logaddexp")(_log_of_sum(jnp.logaddexp, math.e))
promoting("logaddexp2")(_log_of_sum(jnp.logaddexp2, 2))


def _times_log(log: Callable[[jax.Array], jax.Array], shift: int) -> Any:
    return define(
        lambda x, y: jnp.where((x == 0) & ~jnp.isnan(y), 0, x * log(y)),
        lambda t, _, x, y: t * jnp.where((x == 0) & (y <= -shift), 0, log(y)),
        lambda t, _, x, y: t * (x / (y + shift)),
    )


promoting("xlogy")(_times_log(jnp.log, 0))
promoting("special_xlog1py")(_times_log(jnp.log1p, 1))
promoting("special_entr")(define(special.entr, lambda t, _, x: -t * (1 + jnp.log(x))))


@promoting("logit")
def _logit(x: jax.Array, eps: jax.Array | None) -> jax.Array:
    if eps is not None:
        x = jnp.where(x < eps, eps, jnp.where(x > 1 - eps, 1 - eps, x))
    return _log_odds(x)


_log_odds = define(
    special.logit,
    lambda t, _, x: t * jnp.where((x < 0) | (x > 1), jnp.nan, 1 / (x * (1 - x))),
)
