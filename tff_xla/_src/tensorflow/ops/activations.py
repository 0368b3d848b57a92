"""Biases and activation functions, with their gradients."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.tensorflow.arrays import rounding, windows
from tff_xla._src.tensorflow.graph import graphs, op_registry

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.7580993408473768


@op_registry.rule("BiasAdd", "BiasAddV1", defaults={"data_format": "NHWC"})
def _bias_add(node: graphs.Node, x: jax.Array, bias: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, x.ndim)
    others = [a for a in range(x.ndim) if a != axis]
    return rounding.rounded(x + lax.expand_dims(bias, others))


@op_registry.rule("BiasAddGrad", defaults={"data_format": "NHWC"})
def _bias_add_grad(node: graphs.Node, g: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, g.ndim)
    return jnp.sum(g, [a for a in range(g.ndim) if a != axis]).astype(g.dtype)


def _gated(is_open: jax.Array, g: jax.Array) -> jax.Array:
    # TensorFlow multiplies by the gate, so a gradient that is not finite gets through,
    # and aggregators then drop the client.
    return jnp.where(is_open, g, g * 0)


@op_registry.rule("Relu")
def _relu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.maximum(x, 0)


@op_registry.rule("ReluGrad")
def _relu_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return _gated(x > 0, g)


@op_registry.rule("Relu6")
def _relu6(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.minimum(jnp.maximum(x, 0), 6)


@op_registry.rule("Relu6Grad")
def _relu6_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return _gated((x > 0) & (x < 6), g)


@op_registry.rule("LeakyRelu", defaults={"alpha": 0.20000000298023224})
def _leaky_relu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, x * node["alpha"])


@op_registry.rule("LeakyReluGrad", defaults={"alpha": 0.20000000298023224})
def _leaky_relu_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, g, g * node["alpha"])


@op_registry.rule("Elu")
def _elu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, jnp.expm1(x), x)


@op_registry.rule("EluGrad")
def _elu_grad(node: graphs.Node, g: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(y < 0, g * (y + 1), g)


@op_registry.rule("Selu")
def _selu(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jnp.where(x < 0, _SELU_FLOOR * jnp.expm1(x), _SELU_SCALE * x)


@op_registry.rule("SeluGrad")
def _selu_grad(node: graphs.Node, g: jax.Array, y: jax.Array) -> jax.Array:
    return g * jnp.where(y < 0, y + _SELU_FLOOR, _SELU_SCALE)


@op_registry.rule("Softplus")
def _softplus(node: graphs.Node, x: jax.Array) -> jax.Array:
    return jax.nn.softplus(x)


@op_registry.rule("SoftplusGrad")
def _softplus_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return g / (jnp.exp(-x) + 1)


@op_registry.rule("Softsign")
def _softsign(node: graphs.Node, x: jax.Array) -> jax.Array:
    return rounding.quotient(x, jnp.abs(x) + 1)


@op_registry.rule("SoftsignGrad")
def _softsign_grad(node: graphs.Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return g / jnp.square(jnp.abs(x) + 1)
