"""Biases, activation functions and the losses that are one op, with their gradients."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays import rounding, windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.passes import effects

_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = 1.7580993408473768


@rule("BiasAdd", "BiasAddV1", defaults={"data_format": "NHWC"})
def _bias_add(node: Node, x: jax.Array, bias: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, x.ndim)
    others = [a for a in range(x.ndim) if a != axis]
    return rounding.rounded(x + lax.expand_dims(bias, others))


@rule("BiasAddGrad", defaults={"data_format": "NHWC"})
def _bias_add_grad(node: Node, g: jax.Array) -> jax.Array:
    axis = windows.channel_axis(node, g.ndim)
    return jnp.sum(g, [a for a in range(g.ndim) if a != axis]).astype(g.dtype)


def _gated(is_open: jax.Array, g: jax.Array) -> jax.Array:
    # TensorFlow multiplies by the gate, so a gradient that is not finite gets through,
    # and aggregators then drop the client.
    return jnp.where(is_open, g, g * 0)


def _softmaxes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the softmax and its logarithm."""
    shifted = logits - jnp.max(logits, -1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(shifted)
    total = jnp.sum(powers, -1, keepdims=True)
    return powers / total, shifted - jnp.log(total)


_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "Relu": lambda x: jnp.maximum(x, 0),
    "Relu6": lambda x: jnp.minimum(jnp.maximum(x, 0), 6),
    "Elu": lambda x: jnp.where(x < 0, jnp.expm1(x), x),
    "Selu": lambda x: jnp.where(x < 0, _SELU_FLOOR * jnp.expm1(x), _SELU_SCALE * x),
    "Softplus": jax.nn.softplus,
    "Softsign": lambda x: rounding.quotient(x, jnp.abs(x) + 1),
    "Softmax": lambda logits: _softmaxes(logits)[0],
    "LogSoftmax": lambda logits: _softmaxes(logits)[1],
    "L2Loss": lambda x: jnp.sum(jnp.square(x) * 0.5),
    # These take the result's gradient, and the activation's input `x` or result `y`.
    "ReluGrad": lambda g, x: _gated(x > 0, g),
    "Relu6Grad": lambda g, x: _gated((x > 0) & (x < 6), g),
    "EluGrad": lambda g, y: jnp.where(y < 0, g * (y + 1), g),
    "SeluGrad": lambda g, y: g * jnp.where(y < 0, y + _SELU_FLOOR, _SELU_SCALE),
    "SoftplusGrad": lambda g, x: g / (jnp.exp(-x) + 1),
    "SoftsignGrad": lambda g, x: g / jnp.square(jnp.abs(x) + 1),
}


@rule(*_FUNCTIONS)
def _function(node: Node, *operands: jax.Array) -> jax.Array:
    return _FUNCTIONS[node.op](*operands)


@rule("LeakyRelu", defaults={"alpha": 0.20000000298023224})
def _leaky_relu(node: Node, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x, x * node["alpha"])


@rule("LeakyReluGrad", defaults={"alpha": 0.20000000298023224})
def _leaky_relu_grad(node: Node, g: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(x > 0, g, g * node["alpha"])


_LOSS = ("loss", "backprop")


@rule("SoftmaxCrossEntropyWithLogits", outputs=_LOSS)
def _cross_entropy(
    node: Node, logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits, labels = jnp.broadcast_arrays(logits, labels)
    probabilities, logarithms = _softmaxes(logits)
    return jnp.sum(labels * -logarithms, -1), probabilities - labels


@rule("SparseSoftmaxCrossEntropyWithLogits", outputs=_LOSS)
def _sparse_cross_entropy(
    node: Node, logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array]:
    classes = logits.shape[1]
    effects.check(
        (labels >= 0) & (labels < classes),
        f"Received a label value which is outside the valid range of [0, {classes}), "
        f"in {node}.",
    )
    chosen = lax.eq(
        lax.broadcast_in_dim(labels, logits.shape, [0]),
        lax.broadcasted_iota(labels.dtype, logits.shape, 1),
    )
    probabilities, logarithms = _softmaxes(logits)
    loss = jnp.sum(jnp.where(chosen, -logarithms, 0), -1)
    return loss, probabilities - chosen.astype(logits.dtype)
