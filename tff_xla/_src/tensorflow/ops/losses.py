"""Softmax, and the losses that are one op."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src import effects
from tff_xla._src.tensorflow.graph import Node, rule

_LOSS = ("loss", "backprop")


def _softmaxes(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the softmax and its logarithm."""
    shifted = logits - jnp.max(logits, -1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(shifted)
    total = jnp.sum(powers, -1, keepdims=True)
    return powers / total, shifted - jnp.log(total)


@rule("Softmax")
def _softmax(node: Node, logits: jax.Array) -> jax.Array:
    return _softmaxes(logits)[0]


@rule("LogSoftmax")
def _log_softmax(node: Node, logits: jax.Array) -> jax.Array:
    return _softmaxes(logits)[1]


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


@rule("L2Loss")
def _l2_loss(node: Node, x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(x) * 0.5)
