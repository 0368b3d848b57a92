"""Tells which axes of a metric to take the mean over, and which to keep."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

Shape = tuple[int, ...]
# A metric's sizes, with `None` for each axis to take the mean over.
Layout = tuple[int | None, ...]


def find(shapes: Sequence[Shape], losses: Sequence[Shape], rows: int) -> Layout:
    """Compares a metric's shapes in several traces. The first has `rows` examples."""
    if shapes == losses:
        return ()  # Such as an accuracy beside a loss for each token.
    first = max(shapes, key=len)
    if len(shapes) == 1:
        return tuple(None if i == 0 and n == rows else n for i, n in enumerate(first))
    sizes = zip(*(shape for shape in shapes if len(shape) == len(first)), strict=True)
    return tuple(n[0] if len(set(n)) == 1 else None for n in sizes)


def reported_shape(layout: Layout) -> Shape:
    """Returns the shape in which a metric is reported."""
    shape = tuple(size for size in layout if size is not None)
    return () if math.prod(shape) == 1 else shape


def mean(name: str, value: jax.Array, layout: Layout) -> jax.Array:
    """Returns a metric of a batch in the shape in which it is reported."""
    value, shape = jnp.asarray(value), reported_shape(layout)
    if not jax.export.is_symbolic_dim(value.size) and value.size == math.prod(shape):
        return value.reshape(shape)  # A mean of one integer would round it.
    if not shape:
        return jnp.mean(value)
    if value.ndim == len(layout):
        value = jnp.mean(value, [i for i, size in enumerate(layout) if size is None])
    if value.shape != shape:
        raise ValueError(
            f"The metric `{name}` has the shape {shape} for some batches and "
            f"{value.shape} for others. Take the mean over the axes that vary."
        )
    return value
