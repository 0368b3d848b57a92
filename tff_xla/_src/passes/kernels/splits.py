"""`split` into many parts, for each of which XLA would compile a kernel."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes import rewrites

_MANY = 4


def split_or_repaired(eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
    """As `rewrites.repaired`, for code that is neither mapped nor differentiated."""
    if eqn.primitive.name != "split" or eqn.params["axis"] or len(eqn.outvars) < _MANY:
        return rewrites.repaired(eqn, args)
    avals = jaxprs.avals(eqn.outvars)
    if avals[0].dtype not in (np.float16, np.float32, np.float64) or avals[0].weak_type:
        return rewrites.repaired(eqn, args)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return jax.ffi.ffi_call("tff_xla_split", shapes)(*args)
