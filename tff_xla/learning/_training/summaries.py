"""A few numbers for each array of a pytree, by which to tell it from another."""

import zlib
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from tff_xla.learning._federated import PyTree
from tff_xla.learning._training import named_arrays

Summary = dict[str, list[float]]
_ROUNDING = 1e-5  # Other devices draw the same initial weights up to much less.


def of(tree: PyTree) -> Summary:
    """Returns each array's root mean square, and its product with a unit vector."""
    found = {}
    for name, array in named_arrays.flatten(tree).arrays:
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            found[name] = [0.0, zlib.crc32(array.astype(np.int64).tobytes())]
            continue
        wide = array.astype(complex if array.dtype.kind == "c" else float)
        x = np.nan_to_num(wide.ravel().view(float), copy=False, posinf=1, neginf=-1)
        root = max(x.size, 1) ** 0.5
        found[name] = [np.linalg.norm(x) / root, x @ np.cos(np.arange(x.size)) / root]
    return {name: [*map(float, numbers)] for name, numbers in found.items()}


def unlike(then: Mapping[str, list[float]], now: Summary) -> list[str]:
    """Names the arrays that both have, and that differ by more than rounding."""
    return [
        name
        for name, old in then.items()
        if name in now and not np.allclose(old, now[name], 0, _ROUNDING * old[0])
    ]
