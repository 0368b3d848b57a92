"""Gradients through float16, whose small numbers would round to zero unscaled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from tff_xla.learning._federated import PyTree, T

_FIRST_SCALE = 2.0**15  # That of Keras's `LossScaleOptimizer`.
_LAST_SCALE, _SHRINK = 2.0**-17, 16  # Powers of two change no digit of a gradient.


def value_and_grad(
    loss: Callable[[PyTree], tuple[jax.Array, T]], params: PyTree
) -> tuple[tuple[jax.Array, T], PyTree]:
    """As `jax.value_and_grad` with `has_aux`, at a scale that does not overflow.

    Keras skips a step that overflows, and lowers the scale for the next. A client may
    have too few steps for that, so this repeats the backward pass at the lower scale.
    """
    value, backward, aux = jax.vjp(loss, params, has_aux=True)

    def is_needed(carry: tuple[jax.Array, PyTree]) -> jax.Array:
        scale, grads = carry
        finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)])
        overflows = jnp.isfinite(value) & ~finite.all() & (scale >= _LAST_SCALE)
        return (scale == _FIRST_SCALE) | overflows

    def attempt(carry: tuple[jax.Array, PyTree]) -> tuple[jax.Array, PyTree]:
        scale = carry[0]
        grads = jax.tree.map(lambda g: (g / scale).astype(g.dtype), backward(scale)[0])
        return scale / _SHRINK, grads

    first = jnp.asarray(_FIRST_SCALE, value.dtype), optax.tree.zeros_like(params)
    return (value, aux), jax.lax.while_loop(is_needed, attempt, first)[1]
