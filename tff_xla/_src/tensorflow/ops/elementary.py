"""Elementary functions of one argument, and the ops that are their gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.tensorflow.arrays import rounding
from tff_xla._src.tensorflow.graph import Node, rule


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
