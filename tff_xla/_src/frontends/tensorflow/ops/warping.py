"""Reads images at places that are computed at run time."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays.rounding import product, quotient, rounded
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_CROP = {"method": "bilinear", "extrapolation_value": 0.0}


def _pixels(images: jax.Array, *places: jax.Array) -> jax.Array:
    return images.at[tuple(p.astype(np.int32) for p in places)].get(mode="clip")


def _interpolate(
    method: str, read: Callable[..., jax.Array], y: jax.Array, x: jax.Array
) -> jax.Array:
    if method.lower() == "nearest":
        return read(lax.round(y), lax.round(x))
    top, left = jnp.floor(y), jnp.floor(x)

    def mix(a: jax.Array, b: jax.Array, part: jax.Array) -> jax.Array:
        return (1 - part[..., None]) * a + part[..., None] * b

    upper, lower = (
        mix(read(r, left), read(r, left + 1), x - left) for r in (top, top + 1)
    )
    return mix(upper, lower, y - top)


def _fold(mode: str, x: jax.Array, size: int) -> jax.Array:
    """Brings places from outside the image into it."""
    if mode == "CONSTANT":
        return x
    if mode == "REFLECT":
        rest = lax.rem(x, jnp.asarray(2 * size, x.dtype))
        before = jnp.where(rest < -size, rest + 2 * size, -rest - 1)
        after = jnp.where(rest >= size, 2 * size - rest - 1, rest)
        x = jnp.where(x < 0, before, after)
    elif mode == "WRAP" and size > 1:
        laps = jnp.trunc(quotient(x, size - 1))
        laps = jnp.where(x < 0, laps - 1, jnp.where(x > size - 1, laps, 0))
        x -= size * laps.astype(x.dtype)
    return jnp.clip(x, 0, size - 1)


@rule(
    "ImageProjectiveTransformV2",
    "ImageProjectiveTransformV3",
    defaults={"fill_mode": "CONSTANT"},
)
def _project(
    node: Node,
    images: jax.Array,
    maps: jax.Array,
    size: jax.Array,
    fill: jax.Array | int = 0,
) -> jax.Array:
    count, height, width, _ = images.shape
    shape = (count, *tensors.shape(size))
    if images.size == 0:
        return jnp.full((*shape, images.shape[3]), fill, images.dtype)
    image, row, column = (lax.broadcasted_iota(np.float32, shape, a) for a in range(3))
    terms = [maps[:, i, None, None] for i in range(8)] + [1]

    def affine(a: jax.Array | int, b: jax.Array | int, c: jax.Array | int) -> jax.Array:
        return rounded(product(a, column) + product(b, row)) + c

    depth = affine(*terms[6:])
    x, y = (quotient(affine(*terms[i : i + 3]), depth) for i in (0, 3))
    x, y = _fold(node["fill_mode"], x, width), _fold(node["fill_mode"], y, height)
    fill = jnp.asarray(fill).astype(images.dtype)

    def read(y: jax.Array, x: jax.Array) -> jax.Array:
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        values = jnp.where(inside[..., None], _pixels(images, image, y, x), fill)
        return values if node["interpolation"] == "NEAREST" else values.astype(x.dtype)

    result = _interpolate(node["interpolation"], read, y, x).astype(images.dtype)
    return jnp.where(depth[..., None] == 0, fill, result)


def _spaced(start: jax.Array, stop: jax.Array, size: int, count: int) -> jax.Array:
    """Returns [boxes, count] places. The last bit decides if the last is inside."""
    start, stop = start[:, None], stop[:, None]
    if count == 1:
        return product(start + stop, 0.5 * (size - 1))
    step = quotient(product(stop - start, size - 1), count - 1)
    offsets = product(step, np.arange(count, dtype=np.float32)[None])
    return product(start, size - 1) + offsets


def _crop(
    node: Node,
    images: jax.Array,
    boxes: jax.Array,
    which: jax.Array,
    size: Sequence[int],
    fill: float,
) -> jax.Array:
    _, height, width, depth = images.shape
    if images.size == 0:
        return jnp.full((boxes.shape[0], *size, depth), fill, np.float32)
    y = _spaced(boxes[:, 0], boxes[:, 2], height, size[0])[:, :, None]
    x = _spaced(boxes[:, 1], boxes[:, 3], width, size[1])[:, None, :]
    inside = (y >= 0) & (y <= height - 1) & (x >= 0) & (x <= width - 1)

    def read(y: jax.Array, x: jax.Array) -> jax.Array:
        return _pixels(images, which[:, None, None], y, x).astype(np.float32)

    return jnp.where(inside[..., None], _interpolate(node["method"], read, y, x), fill)


@rule("CropAndResize", defaults=_CROP)
def _crop_and_resize(
    node: Node, images: jax.Array, boxes: jax.Array, which: jax.Array, size: jax.Array
) -> jax.Array:
    exists = (which >= 0) & (which < images.shape[0])
    effects.check(exists, f"A box belongs to no image, in {node}.")
    shape = tensors.integers(size, "the size")
    return _crop(node, images, boxes, which, shape, node["extrapolation_value"])


@rule("CropAndResizeGradImage", defaults=_CROP)
def _crop_and_resize_grad(
    node: Node, g: jax.Array, boxes: jax.Array, which: jax.Array, sizes: jax.Array
) -> jax.Array:
    def crop(images: jax.Array) -> jax.Array:
        return _crop(node, images, boxes, which, g.shape[1:3], 0)

    like = jnp.zeros(tensors.shape(sizes), g.dtype)
    return jax.vjp(crop, like)[1](g)[0].astype(node["T"])
