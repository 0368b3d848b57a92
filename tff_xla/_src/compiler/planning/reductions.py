"""A sum, a minimum or a maximum: what it starts from, and how it takes a value."""

import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import dtypes
from tff_xla._src.base.types import DType

OPS = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}
_LARGE = 2**16  # Elements.


def block_size(elements: int) -> int:
    """Returns how many terms a sum takes in a row, before it sets their total aside.

    Its error is that of so many terms, however many clients there are. The total is a
    second copy of the sum, which a large model is spared in cohorts of usual sizes.
    """
    return 2**8 if elements < _LARGE else 2**13


def identity(kind: str, dtype: DType) -> np.ndarray:
    """Returns the result for no clients, in the dtype to accumulate in.

    As in TFF, the extremes start from the largest finite values.
    """
    if kind == "sum":
        return np.zeros((), dtypes.accumulation_dtype(dtype))
    limits = (jnp.finfo if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo)(dtype)
    return np.array(limits.max if kind == "min" else limits.min, dtype)
