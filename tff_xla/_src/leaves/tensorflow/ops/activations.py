"""Biases and activation functions, with their gradients."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.leaves.tensorflow import graphs, registry, rounding, windows

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.7580993408473768


@registry.rule("BiasAdd", "BiasAddV1", defaults={"data_format": "NHWC"})
def _bias_add(node: graphs.Node, x: jax.Array, bias: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, x.ndim)
    others = [a for a in range(x.ndim) if a != axis]
    return rounding.rounded(x + lax.expand_dims(bias, others))


@registry.rule("BiasAddGrad", defaults={"data_format": "NHWC"})
def _bias_add_grad(node: graphs.Node, g: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, g.ndim)
    return jnp.sum(g, [a for a in range(g.ndim) if a != axis]).astype(g.dtype)


def _gated(is_open: jax.Array, g: jax.Array) -> jax.Array:
    # TensorFlow multiplies by the gate, so a gradient that is not finite gets through,
    # and aggregators then drop the client.
    return jnp.where(is_open, g, g * 0)


@registry.rule("Relu")
def _relu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


@registry.rule("ReluGrad")
def _relu_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return _gated(x > 0, g)


@registry.rule("Relu6")
def _relu6(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.maximum(x, 0), 6)


@registry.rule("Relu6Grad")
def _relu6_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return _gated((x > 0) & (x < 6), g)


@registry.rule("LeakyRelu", defaults={"alpha": 0.20000000298023224})
def _leaky_relu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, x * node["alpha"])


@registry.rule("LeakyReluGrad", defaults={"alpha": 0.20000000298023224})
def _leaky_relu_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, g, g * node["alpha"])


@registry.rule("Elu")
def _elu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.expm1(x), x)


@registry.rule("EluGrad")
def _elu_grad(node: graphs.Node, g: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y < 0, g * (y + 1), g)


@registry.rule("Selu")
def _selu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, _SELU_FLOOR * jnp.expm1(x), _SELU_SCALE * x)


@registry.rule("SeluGrad")
def _selu_grad(node: graphs.Node, g: jax.Array, y: jax.Array) -> jax.Array:
    return g * jnp.where(y < 0, y + _SELU_FLOOR, _SELU_SCALE)


@registry.rule("Softplus")
def _softplus(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jax.nn.softplus(x)


@registry.rule("SoftplusGrad")
def _softplus_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return g / (jnp.exp(-x) + 1)


@registry.rule("Softsign")
def _softsign(node: graphs.Node, x: jax.Array) -> jax.Array:
    return rounding.quotient(x, jnp.abs(x) + 1)


@registry.rule("SoftsignGrad")
def _softsign_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return g / jnp.square(jnp.abs(x) + 1)
