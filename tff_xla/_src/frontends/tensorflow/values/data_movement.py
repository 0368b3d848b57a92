"""Moves elements around without computing, so that what was known stays known."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat
from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import attributes
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.frontends.tensorflow.values.tensors import (
    Deferred,
    Sizes,
    Tensor,
    to_jax,
)

_MAX_SIZES = 64  # A longer tensor of sizes is no shape, and is slow to convert.
_MAX_CONSTANT = 2**16  # A larger one is better computed than stored in the program.


def move(
    fn: Callable[..., Array], *values: Tensor, sizes: Sequence[Size] = ()
) -> Tensor:
    """Returns the tensor `fn(xp, *arrays)`, where `xp` is NumPy if possible, or JAX.

    `sizes` are those that `fn` uses, since NumPy cannot take symbolic ones.
    """
    if not tensors.is_symbolic(*sizes):
        if all(isinstance(x, np.ndarray) for x in values):
            array = np.asarray(fn(np, *values), values[0].dtype)
            bulky = array.size > _MAX_CONSTANT and any(array.strides)
            if not (bulky and tensors.is_number(array) and compat.is_tracing()):
                return array
        if any(isinstance(x, Sizes) for x in values):
            if (moved := _move_sizes(fn, values)) is not None:
                return moved
        elif all(isinstance(x, np.ndarray | Deferred) for x in values):
            return _move_deferred(fn, values)
    return fn(jnp, *map(to_jax, values))


def _move_sizes(fn: Callable[..., Array], values: Sequence[Tensor]) -> Tensor | None:
    if not all(map(tensors.is_static, values)):
        return None
    items = np.asarray(fn(np, *(tensors.symbolic(x, "") for x in values)), object)
    if items.size > _MAX_SIZES:
        return None
    return tensors.from_sizes(items, values[0].dtype)


def _move_deferred(fn: Callable[..., Array], values: Sequence[Tensor]) -> Tensor:
    @functools.cache
    def compute() -> np.ndarray | None:
        arrays = list(map(tensors.known, values))
        return None if any(x is None for x in arrays) else np.asarray(fn(np, *arrays))

    return tensors.defer(fn(jnp, *map(to_jax, values)), compute, values)


def zeros(shape: Sequence[Size], dtype: np.dtype) -> Tensor:
    """Returns zeros, or empty strings, which take no memory while they are known."""
    return broadcast(np.array(b"" if dtype == attributes.STRING else 0, dtype), shape)


def broadcast(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Returns `x`, broadcast to `shape`."""
    if x.shape == tuple(shape):
        return x
    return move(lambda xp, x: xp.broadcast_to(x, shape), x, sizes=shape)


def reshape(x: Tensor, shape: Sequence[Size]) -> Tensor:
    """Returns the elements of `x` in another shape."""
    if x.shape == tuple(shape):
        return x
    return move(lambda _, x: x.reshape(shape), x, sizes=shape)


def window(
    x: Tensor, starts: Sequence[Any], sizes: Sequence[Any], steps: Sequence[int] = ()
) -> Tensor:
    """Returns `sizes` elements from `starts` on, which must all exist."""
    if tuple(sizes) == x.shape:
        return x
    if 0 in sizes:
        return zeros(sizes, x.dtype)
    steps = steps or [1] * x.ndim
    stops = [i + (n - 1) * k + 1 for i, n, k in zip(starts, sizes, steps, strict=True)]

    def cut(xp: ModuleType, x: Array) -> Array:
        if xp is np:
            return x[tuple(map(slice, starts, stops, steps))]
        return jax.lax.slice(x, starts, stops, steps if max(steps) > 1 else None)

    return move(cut, x, sizes=[*starts, *sizes])


def element(vector: Tensor, index: int) -> Tensor:
    """Returns one element of a vector, which may be known though others are not."""
    if isinstance(vector, tensors.Mixed):
        return vector.parts[index]
    return move(lambda _, x: x[index, ...], vector)
