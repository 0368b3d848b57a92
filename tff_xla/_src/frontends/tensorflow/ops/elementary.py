"""Elementary and special functions, and the ops that are their gradients."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule


def _reciprocal(x: jax.Array) -> jax.Array:
    return lax.div(jnp.ones_like(x), x)


_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Abs": jnp.abs,
    "Neg": jnp.negative,
    "Sign": jnp.sign,
    "Ceil": jnp.ceil,
    "Floor": jnp.floor,
    "Rint": jnp.round,
    "Round": jnp.round,
    "Inv": _reciprocal,
    "Reciprocal": _reciprocal,
    "Square": jnp.square,
    "Sqrt": lax.sqrt,
    "Rsqrt": lax.rsqrt,
    "Exp": lax.exp,
    "Expm1": lax.expm1,
    "Log": lax.log,
    "Log1p": lax.log1p,
    "Sigmoid": lax.logistic,
    "Sin": lax.sin,
    "Cos": lax.cos,
    "Tan": lax.tan,
    "Asin": jnp.arcsin,
    "Acos": jnp.arccos,
    "Atan": jnp.arctan,
    "Sinh": jnp.sinh,
    "Cosh": jnp.cosh,
    "Tanh": lax.tanh,
    "Asinh": jnp.arcsinh,
    "Acosh": jnp.arccosh,
    "Atanh": jnp.arctanh,
    "IsFinite": jnp.isfinite,
    "IsInf": jnp.isinf,
    "IsNan": jnp.isnan,
}

# Each takes the function's result, and that result's gradient.
_GRADIENTS: dict[str, Callable[..., jax.Array]] = {
    "SigmoidGrad": lambda y, dy: dy * y * (1 - y),
    "TanhGrad": lambda y, dy: dy * (1 - y * y),
}
_GRADIENTS_WITH_POLES: dict[str, Callable[..., jax.Array]] = {
    "InvGrad": lambda y, dy: -dy * (y * y),
    "ReciprocalGrad": lambda y, dy: -dy * (y * y),
    "RsqrtGrad": lambda y, dy: -0.5 * (dy * y) * (y * y),
    "SqrtGrad": lambda y, dy: 0.5 * dy / y,
}


@rule(*_FUNCTIONS)
def _function(node: Node, x: jax.Array) -> jax.Array:
    return rounding.rounded(_FUNCTIONS[node.op](x))


@rule(*_GRADIENTS)
def _gradient(node: Node, y: jax.Array, dy: jax.Array) -> jax.Array:
    return _GRADIENTS[node.op](y, dy)


@rule(*_GRADIENTS_WITH_POLES)
def _gradient_with_pole(node: Node, y: jax.Array, dy: jax.Array) -> jax.Array:
    # A zero gradient stays zero where the slope is infinite, as for `sqrt(0)`.
    return jnp.where(dy == 0, 0, _GRADIENTS_WITH_POLES[node.op](jnp.conj(y), dy))


def _incomplete(
    fn: Callable[..., jax.Array], a: jax.Array, x: jax.Array, first: int, last: int
) -> jax.Array:
    """An incomplete gamma function, with its values where `x` is 0 and infinite."""
    valid = (a > 0) & (x >= 0)
    inside = valid & (x > 0) & (a < np.inf) & (x < np.inf)
    ends = jnp.where(x < np.inf, first, jnp.where(a < np.inf, last, 0))
    values = fn(jnp.where(inside, a, 1), jnp.where(inside, x, 1))
    return jnp.where(valid, jnp.where(inside, values, ends), np.nan)


_SPECIAL: dict[str, Callable[..., jax.Array]] = {
    "BesselI0": special.i0,
    "BesselI0e": lax.bessel_i0e,
    "BesselI1": special.i1,
    "BesselI1e": lax.bessel_i1e,
    "Betainc": lax.betainc,
    "Digamma": lambda x: jnp.where(x == 0, -np.inf, lax.digamma(x)),
    "Erf": lax.erf,
    "Erfc": lax.erfc,
    "Erfinv": lax.erf_inv,
    "Igamma": lambda a, x: jnp.where(x == 0, 0, _incomplete(lax.igamma, a, x, 0, 1)),
    "IgammaGradA": lambda a, x: jnp.where(
        x == 0, 0, _incomplete(lax.igamma_grad_a, a, x, 0, 0)
    ),
    "Igammac": lambda a, x: _incomplete(lax.igammac, a, x, 1, 0),
    "Lgamma": lax.lgamma,
    "Ndtri": special.ndtri,
    "Polygamma": lax.polygamma,
    "RandomGammaGrad": lax.random_gamma_grad,
    "Zeta": lax.zeta,
}


@rule(*_SPECIAL)
def _special(node: Node, *operands: jax.Array) -> jax.Array:
    return _evaluate(node.op, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(op: str, *operands: jax.Array) -> jax.Array:
    dtype = operands[0].dtype
    wide = jnp.promote_types(dtype, np.float32)
    arguments = jnp.broadcast_arrays(*(x.astype(wide) for x in operands))
    return _SPECIAL[op](*arguments).astype(dtype)
