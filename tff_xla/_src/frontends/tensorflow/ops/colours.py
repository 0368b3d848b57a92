"""Converts and adjusts the colours of images."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, rule


def _hue(rgb: jax.Array) -> jax.Array:
    red, green, blue = jnp.unstack(rgb, axis=-1)
    top = rgb.max(-1)
    spread = top - rgb.min(-1)
    sixths = jnp.where(
        red == top,
        (green - blue) / spread,
        jnp.where(green == top, (blue - red) / spread + 2, (red - green) / spread + 4),
    )
    return jnp.where(spread > 0, sixths / 6 + (sixths < 0), 0)


def _saturation(rgb: jax.Array) -> jax.Array:
    top = rgb.max(-1)
    return jnp.where(top > 0, (top - rgb.min(-1)) / top, 0)


def _colour(hue: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    """Returns the colour of a hue, whose channels range from `low` to `high`."""
    h = hue * 6
    ramps = jnp.abs(h - 3) - 1, 2 - jnp.abs(h - 2), 2 - jnp.abs(h - 4)
    return jnp.stack([low + (high - low) * jnp.clip(r, 0, 1) for r in ramps], -1)


@rule("RGBToHSV")
def _to_hsv(node: Node, rgb: jax.Array) -> jax.Array:
    return jnp.stack([_hue(rgb), _saturation(rgb), rgb.max(-1)], -1)


@rule("HSVToRGB")
def _to_rgb(node: Node, hsv: jax.Array) -> jax.Array:
    hue, saturation, value = jnp.unstack(hsv, axis=-1)
    return _colour(hue, (1 - saturation) * value, value)


@rule("AdjustHue")
def _adjust_hue(node: Node, rgb: jax.Array, turn: jax.Array) -> jax.Array:
    return _colour((_hue(rgb) + turn) % 1, rgb.min(-1), rgb.max(-1)).astype(rgb.dtype)


@rule("AdjustSaturation")
def _saturate(node: Node, rgb: jax.Array, factor: jax.Array) -> jax.Array:
    saturation, value = jnp.clip(_saturation(rgb) * factor, 0, 1), rgb.max(-1)
    return _colour(_hue(rgb), (1 - saturation) * value, value).astype(rgb.dtype)


@rule("AdjustContrastv2")
def _adjust_contrast(node: Node, x: jax.Array, factor: jax.Array) -> jax.Array:
    mean = x.mean((-3, -2), np.float32, keepdims=True)
    return ((x - mean) * factor + mean).astype(x.dtype)
