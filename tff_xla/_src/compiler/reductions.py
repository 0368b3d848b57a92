"""A sum, a minimum or a maximum: what it starts from, and how it takes a value."""

import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures
from tff_xla._src.types import DType

OPS = {"sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


def identity(kind: str, dtype: DType) -> np.ndarray:
    """Returns the result for no clients, in the dtype to accumulate in.

    As in TFF, the extremes start from the largest finite values.
    """
    if kind == "sum":
        return np.zeros((), structures.accumulation_dtype(dtype))
    limits = (jnp.finfo if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo)(dtype)
    return np.array(limits.max if kind == "min" else limits.min, dtype)
