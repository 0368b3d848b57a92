"""Batch normalisation and local response normalisation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.arrays import windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors

_BATCH = {
    "epsilon": 1e-4,
    "exponential_avg_factor": 1.0,
    "data_format": "NHWC",
    "is_training": True,
}
_LOCAL = {"depth_radius": 5, "bias": 1.0, "alpha": 1.0, "beta": 0.5}
_OUTPUTS = ("y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2")
_GRADIENTS = ("x_backprop", "scale_backprop", "offset_backprop")


def _reduced_axes(node: Node, x: jax.Array) -> tuple[list[int], jax.Array]:
    """Returns all axes but the channels', and how many elements they hold."""
    axes = [a for a in range(x.ndim) if a != windows.channel_axis(node, x.ndim)]
    return axes, tensors.scalar(math.prod(x.shape[a] for a in axes), np.float32)


@rule("FusedBatchNorm", "FusedBatchNormV2", outputs=_OUTPUTS, defaults=_BATCH)
def _batch_norm(
    node: Node,
    x: jax.Array,
    scale: jax.Array,
    offset: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
) -> tuple[jax.Array, ...]:
    axes, count = _reduced_axes(node, x)
    wide, running = x.astype(scale.dtype), [mean, variance]
    if node["is_training"]:
        mean = wide.sum(axes) / count
        variance = jnp.square(wide - lax.expand_dims(mean, axes)).sum(axes) / count
        # Only the running variance has Bessel's correction.
        latest = [mean, variance * (count / jnp.maximum(count - 1, 1))]
        rate = node["exponential_avg_factor"]
        running = [
            new if rate == 1 else (1 - rate) * old + rate * new
            for old, new in zip(running, latest, strict=True)
        ]
    running = [jnp.where(count == 0, np.nan, statistic) for statistic in running]
    factor = scale * lax.rsqrt(variance + node["epsilon"])
    y = (wide - lax.expand_dims(mean, axes)) * lax.expand_dims(factor, axes)
    y += lax.expand_dims(offset, axes)
    return y.astype(x.dtype), *running, mean, variance


@rule("FusedBatchNormV3", outputs=(*_OUTPUTS, "reserve_space_3"), defaults=_BATCH)
def _batch_norm_v3(node: Node, *inputs: jax.Array) -> tuple[Array, ...]:
    return *_batch_norm(node, *inputs), np.zeros((), np.float32)


@rule(
    "FusedBatchNormGrad",
    "FusedBatchNormGradV2",
    outputs=(*_GRADIENTS, "reserve_space_3", "reserve_space_4"),
    defaults=_BATCH,
)
@rule(
    "FusedBatchNormGradV3",
    outputs=(*_GRADIENTS, "reserve_space_4", "reserve_space_5"),
    defaults=_BATCH,
)
def _batch_norm_grad(
    node: Node,
    g: jax.Array,
    x: jax.Array,
    scale: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    *unused: jax.Array,
) -> tuple[Array, ...]:
    axes, count = _reduced_axes(node, x)
    g = g.astype(scale.dtype)
    inverse = lax.expand_dims(lax.rsqrt(variance + node["epsilon"]), axes)
    normal = (x.astype(scale.dtype) - lax.expand_dims(mean, axes)) * inverse
    d_scale, d_offset = (g * normal).sum(axes), g.sum(axes)
    if node["is_training"]:
        g -= lax.expand_dims(d_offset / count, axes)
        g -= normal * lax.expand_dims(d_scale / count, axes)
    dx = g * (lax.expand_dims(scale, axes) * inverse)
    nothing = np.zeros(0, scale.dtype)
    return dx.astype(x.dtype), d_scale, d_offset, nothing, nothing


def _neighbours(node: Node, x: jax.Array) -> jax.Array:
    """Sums over the channels within the radius."""
    radius = node["depth_radius"]
    window, borders = (1, 1, 1, 2 * radius + 1), [(0, 0)] * 3 + [(radius, radius)]
    zero = np.zeros((), x.dtype)
    return lax.reduce_window(x, zero, lax.add, window, (1,) * 4, borders)


def _energy(node: Node, x: jax.Array) -> jax.Array:
    return node["bias"] + node["alpha"] * _neighbours(node, jnp.square(x))


@rule("LRN", defaults=_LOCAL)
def _local_norm(node: Node, x: jax.Array) -> jax.Array:
    return x * _energy(node, x) ** -node["beta"]


@rule("LRNGrad", defaults=_LOCAL)
def _local_norm_grad(node: Node, g: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
    energy, beta = _energy(node, x), node["beta"]
    indirect = x * _neighbours(node, g * y / energy)
    return g * energy**-beta - 2 * node["alpha"] * beta * indirect
