"""Resizes images. A new row or column is a weighted sum of a few old ones."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays import windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors

# Sources and their weights, each [new size, taps]. Places are float32, as TensorFlow's.
Taps = tuple[np.ndarray, np.ndarray]

_GRID = {"align_corners": False, "half_pixel_centers": False}
_FILTER = {"kernel_type": "lanczos3", "antialias": True}
_CUBIC_STEPS = 1024  # TensorFlow looks up cubic weights in a table of this size.


def _step(node: Node, old: int, new: int) -> np.float32:
    corner = int(node["align_corners"] and new > 1)
    return np.float32(old - corner) / np.float32(new - corner)


def _places(node: Node, old: int, new: int) -> np.ndarray:
    half = 0.5 if node["half_pixel_centers"] else 0
    return (np.arange(new, dtype=np.float32) + half) * _step(node, old, new) - half


def _linear_taps(node: Node, old: int, new: int) -> Taps:
    places = _places(node, old, new)
    part = places - np.floor(places)
    return np.c_[np.floor(places), np.ceil(places)], np.c_[1 - part, part]


def _cubic(x: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.select([x < 1, x < 2], [near, far])


def _cubic_taps(node: Node, old: int, new: int) -> Taps:
    places, around = _places(node, old, new)[:, None], np.arange(-1, 3)
    part = np.rint((places - np.floor(places)) * _CUBIC_STEPS) / _CUBIC_STEPS
    sources, distances = np.floor(places) + around, np.abs(around - part)
    if not node["half_pixel_centers"]:
        return sources, _cubic(distances, -0.75)
    return sources, _normalised(_cubic(distances, -0.5), sources, old)


def _normalised(weights: np.ndarray, sources: np.ndarray, old: int) -> np.ndarray:
    weights = np.where((sources >= 0) & (sources < old), weights, 0)
    total = weights.sum(1, keepdims=True)
    return np.divide(weights, total, out=np.zeros_like(weights), where=total != 0)


def _area_taps(node: Node, old: int, new: int) -> Taps:
    step = _step(node, old, new)
    edges = np.arange(new + 1, dtype=np.float32)[:, None] * step
    sources = np.floor(edges[:-1]) + np.arange(np.ceil(step) + 1)
    overlap = np.minimum(sources + 1, edges[1:]) - np.maximum(sources, edges[:-1])
    return sources, np.maximum(overlap, 0) / step


def _mitchell(x: np.ndarray) -> np.ndarray:
    near, far = (21 * x - 36) * x * x + 16, ((-7 * x + 36) * x - 60) * x + 32
    return np.select([x < 1, x < 2], [near, far]) / 18


def _lanczos(radius: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda x: np.where(x < radius, np.sinc(x) * np.sinc(x / radius), 0)


_KERNELS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    **{f"lanczos{radius}": (radius, _lanczos(radius)) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda x: np.where(x < 1.5, np.exp(-2 * x * x), 0)),
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, lambda x: _cubic(x, -0.5)),
    "mitchellcubic": (2, _mitchell),
}


def _filter_taps(
    node: Node, old: int, new: int, scale: np.float32, shift: np.float32
) -> Taps:
    if not scale > 0:
        raise ValueError(f"The scale must be positive, not {scale}.")
    radius, kernel = _KERNELS[node["kernel_type"].lower()]
    step = 1 / scale
    width = max(step, np.float32(1)) if node["antialias"] else np.float32(1)
    places = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * step - step * shift
    first = np.maximum(np.ceil(places - radius * width - 0.5), 0)
    count = min(2 * int(np.ceil(radius * width)) + 1, old)
    sources = first + np.arange(count, dtype=np.float32)
    weights = kernel(np.abs((sources + 0.5 - places) * (1 / width)).astype(np.float64))
    return sources, _normalised(weights * (places >= 0) * (places <= old), sources, old)


def _axes(x: jax.Array, size: Sequence[int]) -> list[tuple[int, int, int]]:
    """Lists the two axes of an image, each with its old and its new size."""
    if tensors.is_symbolic(*x.shape[1:3]):
        raise ValueError("the size of the image varies")
    if min(*x.shape[1:3], *size) <= 0:
        raise ValueError(f"Cannot resize an image of {x.shape[1:3]} to {size}.")
    return list(zip((1, 2), x.shape[1:3], size, strict=True))


def _resample(
    node: Node, x: jax.Array, size: Sequence[int], *motion: jax.Array
) -> jax.Array:
    values = [tensors.static(v, "the scale or the translation") for v in motion]
    for axis, old, new in _axes(x, size):
        if values:
            taps = _filter_taps(node, old, new, *(v[axis - 1] for v in values))
        elif node.op == "ResizeArea":
            taps = _area_taps(node, old, new)
        else:
            find = _cubic_taps if "Bicubic" in node.op else _linear_taps
            taps = find(node, old, new)
        sources, weights = taps[0].astype(np.int32), taps[1].astype(x.dtype)
        others = [a for a in range(5) if a not in (axis, axis + 1)]
        weights = np.expand_dims(weights, others)
        x = jnp.take(x, sources, axis, mode="clip") * weights
        if values or node.op == "ResizeArea":  # These read no pixel without weight.
            x = jnp.where(weights == 0, 0, x)
        x = x.sum(axis + 1)
    return x


@rule("ResizeBilinear", "ResizeBicubic", "ResizeArea", defaults=_GRID)
@rule("ScaleAndTranslate", defaults=_FILTER)
def _resize(node: Node, x: jax.Array, size: jax.Array, *motion: jax.Array) -> jax.Array:
    x, shape = x.astype(np.float32), tensors.integers(size, "the size")
    if node.op == "ResizeBilinear" and shape == x.shape[1:3]:
        return x
    return _resample(node, x, shape, *motion)


@rule("ResizeBilinearGrad", "ResizeBicubicGrad", defaults=_GRID)
@rule("ScaleAndTranslateGrad", defaults=_FILTER)
def _resize_grad(
    node: Node, g: jax.Array, x: jax.Array, *motion: jax.Array
) -> jax.Array:
    def resize(x: jax.Array) -> jax.Array:
        return _resample(node, x, g.shape[1:3], *motion)

    return windows.transposed(resize, x.shape, g).astype(x.dtype)


def _nearest(node: Node, x: jax.Array, size: Sequence[int]) -> jax.Array:
    half = 0.5 if node["half_pixel_centers"] else 0
    for axis, old, new in _axes(x, size):
        places = (np.arange(new, dtype=np.float32) + half) * _step(node, old, new)
        sources = np.floor(places.astype(np.float64) + 0.5 * node["align_corners"])
        if np.array_equal(sources, np.arange(old).repeat(new // old)):
            shape = (*x.shape[: axis + 1], new // old, *x.shape[axis + 1 :])
            x = jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape)
            x = lax.collapse(x, axis, axis + 2)  # Its gradient needs no scatter.
        else:
            x = jnp.take(x, sources.astype(np.int32), axis, mode="clip")
    return x


@rule("ResizeNearestNeighbor", defaults=_GRID)
def _resize_nearest(node: Node, x: jax.Array, size: jax.Array) -> jax.Array:
    return _nearest(node, x, tensors.integers(size, "the size"))


@rule("ResizeNearestNeighborGrad", defaults=_GRID)
def _resize_nearest_grad(node: Node, g: jax.Array, size: jax.Array) -> jax.Array:
    shape = (g.shape[0], *tensors.integers(size, "the size"), g.shape[3])
    return windows.transposed(lambda x: _nearest(node, x, g.shape[1:3]), shape, g)
