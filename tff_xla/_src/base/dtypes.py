"""The dtype in which sums are kept."""

import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import DType


def accumulation_dtype(dtype: DType) -> np.dtype:
    """Returns the dtype of a long sum. A bfloat16 sum of ones would stop at 256."""
    short = jnp.issubdtype(dtype, jnp.floating) and np.dtype(dtype).itemsize < 4
    return np.dtype(np.float32 if short else dtype)
