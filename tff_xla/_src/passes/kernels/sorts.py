"""Sorts of many columns, as for a median. XLA calls a function for each comparison."""

import math

import jax
import numpy as np

from tff_xla._src.passes import thresholds
from tff_xla._src.passes.kernels import library
from tff_xla._src.passes.pipeline import Rewrite

_FEWEST_COLUMNS = 4  # The kernel takes as long for one as for a few vectors of them.
_LONGEST = 2**16  # Its scratch memory has those vectors for each element of a column.


def _sort(
    x: jax.Array, *others: jax.Array, dimension: int, **_: object
) -> jax.Array | None:
    size, inner = x.shape[dimension], math.prod(x.shape[dimension + 1 :])
    if others or x.dtype != np.float32 or jax.typeof(x).weak_type:
        return None
    if not thresholds.FEWEST_ELEMENTS <= x.size < 2**31:
        return None
    if size > min(_LONGEST, x.size // _FEWEST_COLUMNS):
        return None
    return library.call("sort", [x], x.shape, [size, inner])


SORTS = Rewrite("sort_kernel", {"sort": _sort})
