"""The workloads' models as plain JAX functions."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from benchmarks.workloads import TextWorkload, Workload

Weights = list[jax.Array]
Convolutions = Callable[[Weights, jax.Array], jax.Array]
Losses = Callable[[Weights, jax.Array, jax.Array], jax.Array]


def usual_convolutions(weights: Weights, x: jax.Array) -> jax.Array:
    """Two convolutions and a pool, as a user writes them."""
    x, window = _convolved(weights, x), (1, 2, 2, 1)
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")


def reshaping_convolutions(weights: Weights, x: jax.Array) -> jax.Array:
    """The same with a pool whose gradient needs no scatter."""
    return _pooled(_convolved(weights, x))


def tuned_convolutions(weights: Weights, x: jax.Array) -> jax.Array:
    """The same as matrix products: the fastest form found by hand for a CPU loop."""
    for kernel, bias in zip(weights[0:4:2], weights[1:4:2], strict=True):
        side = x.shape[1] - 2
        shifts = [x[:, i : i + side, j : j + side] for i in range(3) for j in range(3)]
        patches = jnp.concatenate(shifts, -1)
        x = jax.nn.relu(patches @ kernel.reshape(-1, kernel.shape[-1]) + bias)
    return _pooled(x)


def _convolved(weights: Weights, x: jax.Array) -> jax.Array:
    for kernel, bias in zip(weights[0:4:2], weights[1:4:2], strict=True):
        x = jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + bias)
    return x


def _pooled(x: jax.Array) -> jax.Array:
    half = x.shape[1] // 2
    return x.reshape(-1, half, 2, half, 2, x.shape[-1]).max((2, 4))


FORMS = {
    "usual": usual_convolutions,
    "reshape": reshaping_convolutions,
    "patches": tuned_convolutions,
}


def example_losses(
    weights: Weights,
    x: jax.Array,
    y: jax.Array,
    convolutions: Convolutions = usual_convolutions,
) -> jax.Array:
    if x.ndim == 4:
        x, weights = convolutions(weights, x).reshape(x.shape[0], -1), weights[4:]
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = jax.nn.relu(x @ kernel + bias)
    return cross_entropy(x @ weights[-2] + weights[-1], y)


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1)[..., 0]


def losses_of(
    workload: Workload, convolutions: Convolutions = usual_convolutions
) -> Losses:
    """Returns the function from weights and a batch to each example's loss."""
    if isinstance(workload, TextWorkload):
        from benchmarks import text_models  # Only these need Flax.

        logits = text_models.logits
        return lambda w, x, y: cross_entropy(logits(workload, w, x), y).mean(1)
    return lambda w, x, y: example_losses(w, x, y, convolutions)
