"""Array operations that keep any dtype: 64-bit, weak, PRNG keys and `float0`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import compat
from tff_xla._src.base.types import ArrayLike, Aval, DType, Shape, Size
from tff_xla._src.passes.padding import symbols


def as_array(x: Any) -> jax.Array:
    """Gives a jaxpr's literal, which may be a Python scalar, an array's methods."""
    return jnp.asarray(x) if isinstance(x, int | float | complex) else x


def cast(x: Any, dtype: DType, weak_type: bool) -> jax.Array:
    """Converts `x`, also to a weak type."""
    aval = jax.typeof(x)
    if (aval.dtype, aval.weak_type) == (dtype, weak_type):
        return x
    return compat.convert(x, dtype, weak_type)


def zeros(shape: Sequence[Any], like: Aval) -> Any:
    """Returns zeros with the dtype and the weakness of the aval `like`."""
    if like.dtype == jax.dtypes.float0:
        return np.zeros(shape, like.dtype)
    return cast(lax.full(shape, 0, like.dtype), like.dtype, like.weak_type)


def as_int32(indices: jax.Array) -> jax.Array:
    """Converts indices, keeping those that are out of range out of range."""
    dtype = jax.typeof(indices).dtype
    info, target = jnp.iinfo(dtype), np.iinfo(np.int32)
    if info.max > target.max:
        low = lax.full((), max(info.min, target.min), dtype)
        indices = lax.clamp(low, indices, lax.full((), target.max, dtype))
    return lax.convert_element_type(indices, np.int32)


def identity(operation: str, dtype: DType) -> np.ndarray:
    """Returns the value that leaves the result of `operation` as it is."""
    if operation in ("add", "sub", "sum", "or", "xor"):
        return np.zeros((), dtype)
    if operation in ("mul", "prod"):
        return np.ones((), dtype)
    if operation == "and":
        return ~np.zeros((), dtype)
    greatest = {"min": True, "max": False, "logsumexp": False}[operation]
    if dtype == np.bool_:
        return np.array(greatest)
    if jnp.issubdtype(dtype, np.integer):
        limits = jnp.iinfo(dtype)
        return np.array(limits.max if greatest else limits.min, dtype)
    infinity = np.inf if greatest else -np.inf
    if jnp.issubdtype(dtype, np.complexfloating):
        return np.array(complex(infinity, infinity), dtype)
    if np.isinf(value := np.array(infinity).astype(dtype)):
        return value
    return np.array(jnp.finfo(dtype).max if greatest else jnp.finfo(dtype).min, dtype)


def where(keep: jax.Array, x: ArrayLike, fill: ArrayLike) -> jax.Array:
    """Returns `x` where `keep`, of the same shape, and the scalar `fill` elsewhere."""
    return lax.select(keep, x, lax.full(np.shape(x), fill, jax.typeof(x).dtype))


def along(vector: jax.Array, shape: Shape, axis: int) -> jax.Array:
    """Broadcasts a vector to `shape`."""
    return lax.broadcast_in_dim(vector, shape, (axis,))


def positions(length: Any) -> jax.Array:
    return lax.iota(np.int32, length)


def fit(x: Any, shape: Sequence[Any]) -> jax.Array:
    """Crops or pads the end of each axis."""
    aval, shape = jax.typeof(x), tuple(shape)
    if aval.shape == shape:
        return x
    if aval.dtype == jax.dtypes.float0:
        return zeros(shape, aval)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(x)
        data = fit(data, shape + data.shape[len(shape) :])
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    growth = [new - old for old, new in zip(aval.shape, shape, strict=True)]
    if all(not symbols.is_symbolic(g) and g <= 0 for g in growth):
        return lax.slice(x, (0,) * len(shape), shape)
    return lax.pad(x, zeros((), aval), [(0, g, 0) for g in growth])


def conform(x: ArrayLike, shape: Shape, like: Aval) -> jax.Array:
    """Fits `x` to `shape`, with the dtype and the weakness of `like`."""
    return cast(fit(x, shape), like.dtype, like.weak_type)


def resize(x: jax.Array, axis: int, length: int) -> jax.Array:
    """Crops or pads the end of one axis."""
    return fit(x, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def take(x: jax.Array, axis: int, indices: jax.Array) -> jax.Array:
    """Gathers along an axis. An index out of range gives any value."""
    x = resize(x, axis, max(x.shape[axis], 1))
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(a for a in range(x.ndim) if a != axis),
        collapsed_slice_dims=(axis,),
        start_index_map=(axis,),
    )
    window = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return lax.gather(x, lax.expand_dims(indices, [1]), numbers, window, mode="clip")


def spread(
    x: jax.Array,
    axis: int,
    size: ArrayLike,
    start: ArrayLike,
    step: ArrayLike,
    length: Size,
    fill: ArrayLike,
) -> jax.Array:
    """Lays `size` rows of `x` out from `start`, `step` apart, in `length` of `fill`."""
    offset = positions(length) - start
    row = offset // step
    keep = (offset >= 0) & (offset % step == 0) & (row < size)
    x = take(x, axis, row)
    return lax.select(along(keep, x.shape, axis), x, lax.broadcast(fill, x.shape))
