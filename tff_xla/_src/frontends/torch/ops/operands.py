"""What many rules do to their operands: promote them, and find their axes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tff_xla._src.base.types import DType, Size
from tff_xla._src.frontends.torch import layouts, tensors
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import F, pointwise
from tff_xla._src.passes.padding import symbols

Result = jax.ShapeDtypeStruct
Scalar = Any  # A Python number, a size, or an array without axes.
Dims = int | Sequence[int] | None


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_one(size: Size) -> bool:
    """Tells whether a size is 1 in all calls."""
    return not symbols.is_symbolic(size) and size == 1


def working_dtype(dtype: DType) -> np.dtype:
    """PyTorch computes in float32 what it stores in fewer bits."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if narrow else dtype)


def widened(x: jax.Array) -> jax.Array:
    return x.astype(working_dtype(x.dtype))


def cast(x: Scalar, dtype: DType) -> Any:
    """Converts as C++ does. A Python number stays known, as a NumPy scalar."""
    if x is None:
        return None
    if isinstance(x, int | float | complex):
        with np.errstate(over="ignore"):
            return np.array(x).astype(dtype)[()]
    return jnp.asarray(x).astype(dtype)


def promoted(x: Scalar, y: Scalar) -> tuple[Any, Any]:
    """Casts two operands to the dtype in which PyTorch compares them."""

    def example(z: Scalar) -> Any:
        if not isinstance(z, jax.Array):
            return 0 if symbols.is_symbolic(z) else z
        dtype = tensors.torch_dtype(z.dtype)
        return torch.empty([0] * z.ndim, dtype=dtype, device="meta")

    dtype = tensors.numpy_dtype(torch.result_type(example(x), example(y)))
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return cast(x, dtype), cast(y, dtype)


def promoting(*names: str) -> Callable[[F], F]:
    """Enters a pointwise rule that gets its operands in the result's working dtype."""

    def enter(fn: F) -> F:
        @pointwise(*names)
        def promote(*args: Scalar, result: Result, **kwargs: Any) -> Any:
            dtype = working_dtype(result.dtype)
            return fn(*(cast(x, dtype) for x in args), **kwargs)

        return fn

    return enter


def axes_of(dims: Dims, ndim: int) -> tuple[int, ...]:
    """No dims stand for all. A tensor without axes accepts the dims 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return tuple(dim % ndim for dim in dims) if ndim else ()


def along(x: Tensor, dim: int, fn: Callable[[jax.Array, int], Any]) -> Any:
    """Calls `fn(array, axis)` in the layout of `x`. Its arrays keep all their axes."""
    if not x.ndim:
        return jax.tree.map(lambda y: y[0], fn(layouts.array_of(x)[None], 0))
    order = layouts.order_of(x)
    arrays = fn(layouts.array_of(x), order.index(dim % x.ndim))
    return jax.tree.map(lambda y: layouts.tensor(y, order), arrays)


def reduced(x: Tensor, dims: Dims, keepdim: bool, fn: Callable[..., Any]) -> Any:
    """Calls `fn(array, axes)` in the layout of `x`. It leaves those axes of size 1."""
    order, gone = layouts.order_of(x), axes_of(dims, x.ndim)
    axes = tuple(sorted(order.index(axis) for axis in gone))
    arrays = fn(layouts.array_of(x), axes)
    if keepdim:
        return jax.tree.map(lambda y: layouts.tensor(y, order), arrays)
    left = [axis for axis in order if axis not in gone]
    ranks = [sorted(left).index(axis) for axis in left]
    return jax.tree.map(lambda y: layouts.tensor(y.squeeze(axes), ranks), arrays)
