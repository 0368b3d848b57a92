"""Ops that bound values from below or above."""

import jax
import jax.numpy as jnp

from tff_xla._src.frontends.tensorflow.graph import Node, rule


@rule("Maximum")
def _maximum(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.maximum(x, y)


@rule("Minimum")
def _minimum(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.minimum(x, y)


@rule("ClipByValue")
def _clip(node: Node, x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.minimum(x, high), low)
