"""Activations, with PyTorch's derivatives at their kinks."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.derivatives import define, passing
from tff_xla._src.frontends.torch.ops.operands import Result, along, promoting, widened
from tff_xla._src.frontends.torch.ops.registry import layout_rule, pointwise

pointwise("relu")(jax.nn.relu)
promoting("sigmoid")(jax.nn.sigmoid)
promoting("silu")(jax.nn.silu)
promoting("mish")(jax.nn.mish)
promoting("log_sigmoid")(jax.nn.log_sigmoid)
promoting("leaky_relu", "_prelu_kernel")(lambda x, a: jnp.where(x > 0, x, a * x))
promoting("hardtanh")(
    define(jnp.clip, passing(lambda x, low, high: (x > low) & (x < high)), None, None)
)


@promoting("gelu")
def _gelu(x: jax.Array, approximate: str = "none") -> jax.Array:
    return jax.nn.gelu(x, approximate == "tanh")


def _ramp(x: jax.Array) -> jax.Array:
    return jnp.clip(x + 3, 0, 6) / 6


promoting("hardsigmoid")(define(_ramp, lambda t, _, x: jnp.where(abs(x) < 3, t / 6, 0)))
promoting("hardswish")(
    define(
        lambda x: x * _ramp(x),
        lambda t, _, x: jnp.where(x <= -3, 0, t * jnp.where(x < 3, x / 3 + 0.5, 1)),
    )
)


@promoting("elu")
def _elu(x: jax.Array, alpha: float, scale: float, input_scale: float) -> jax.Array:
    below = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, below)


promoting("celu")(lambda x, alpha: _elu(x, alpha, 1, 1 / alpha))


@promoting("softplus")
def _softplus(x: jax.Array, beta: float, threshold: float) -> jax.Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _normalized(fn: Callable[..., jax.Array], x: Tensor, dim: int, _: bool) -> Tensor:
    """The last argument asks for float32, which the result's dtype also says."""
    return along(x, dim, lambda array, axis: fn(widened(array), axis))


layout_rule("_softmax")(functools.partial(_normalized, jax.nn.softmax))
layout_rule("_log_softmax")(functools.partial(_normalized, jax.nn.log_softmax))


@layout_rule("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, _: object, *, result: Result) -> Tensor:
    def softmax(array: jax.Array, axis: int) -> jax.Array:
        array = widened(lax.convert_element_type(array, result.dtype))
        hidden = jnp.all(array == -jnp.inf, axis, keepdims=True)
        return jnp.where(hidden, 0, jax.nn.softmax(jnp.where(hidden, 0, array), axis))

    return along(x, dim, softmax)
