"""Special functions: of the error, gamma and Bessel kinds."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from tff_xla._src.tensorflow.graph import Node, rule


def _incomplete(
    fn: Callable[..., jax.Array], a: jax.Array, x: jax.Array, first: int, last: int
) -> jax.Array:
    """An incomplete gamma function, with its values where `x` is 0 and infinite."""
    valid = (a > 0) & (x >= 0)
    inside = valid & (x > 0) & (a < np.inf) & (x < np.inf)
    ends = jnp.where(x < np.inf, first, jnp.where(a < np.inf, last, 0))
    values = fn(jnp.where(inside, a, 1), jnp.where(inside, x, 1))
    return jnp.where(valid, jnp.where(inside, values, ends), np.nan)


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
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


@rule(*_FUNCTIONS)
def _special(node: Node, *operands: jax.Array) -> jax.Array:
    return _evaluate(node.op, *operands)


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(op: str, *operands: jax.Array) -> jax.Array:
    dtype = operands[0].dtype
    wide = jnp.promote_types(dtype, np.float32)
    arguments = jnp.broadcast_arrays(*(x.astype(wide) for x in operands))
    return _FUNCTIONS[op](*arguments).astype(dtype)
