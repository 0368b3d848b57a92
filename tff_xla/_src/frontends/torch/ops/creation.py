"""Makes tensors from numbers and sizes."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.torch.ops.operands import (
    Result,
    Scalar,
    cast,
    working_dtype,
)
from tff_xla._src.frontends.torch.ops.registry import pointwise, rule


@rule("full", "scalar_tensor")
def _full(*args: Scalar, result: Result) -> jax.Array:
    return jnp.full(result.shape, cast(args[-1], result.dtype))


pointwise("full_like", "fill")(_full)


@rule("empty", "empty_permuted", "empty_strided", "new_empty_strided")
def _empty(*_: object, result: Result) -> jax.Array:
    return jnp.zeros(result.shape, result.dtype)


@rule("arange")
def _arange(*args: Scalar, result: Result) -> jax.Array | np.ndarray:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    [count], dtype = result.shape, working_dtype(result.dtype)
    if dtype.kind == "f" and all(isinstance(x, int | float) for x in (*args, count)):
        return start + step * np.arange(count)  # In float64, as PyTorch does.
    return cast(start, dtype) + cast(step, dtype) * jnp.arange(count, dtype=dtype)


@rule("tril_indices")
def _tril_indices(rows: int, columns: int, offset: int) -> np.ndarray:
    return np.stack(np.tril_indices(int(rows), offset, int(columns)))


@rule("triu_indices")
def _triu_indices(rows: int, columns: int, offset: int) -> np.ndarray:
    return np.stack(np.triu_indices(int(rows), offset, int(columns)))
