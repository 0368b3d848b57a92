"""What a sum, a minimum or a maximum starts from."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures


def of(kind: str, dtype: Any) -> np.ndarray:
    """Returns the result for no clients, in the dtype to accumulate in.

    As in TFF, the extremes start from the largest finite values.
    """
    if kind == "sum":
        return np.zeros((), structures.accumulation_dtype(dtype))
    limits = (jnp.finfo if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo)(dtype)
    return np.array(limits.max if kind == "min" else limits.min, dtype)
