"""`split` into many parts, for each of which XLA would compile a kernel."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes import repairs
from tff_xla._src.passes.pipeline import Pass, Pipeline

SPLITS = Pass("split_kernel")
_MANY = 4


def split_or_repaired(
    pipeline: Pipeline, eqn: core.JaxprEqn, args: Arrays
) -> Sequence[jax.Array]:
    """Evaluates an equation of the server's, as a rule for `jaxprs.interpret`."""
    if eqn.primitive.name != "split" or eqn.params["axis"] or len(eqn.outvars) < _MANY:
        return repairs.repaired(eqn, args)
    avals = jaxprs.avals(eqn.outvars)
    floats = avals[0].dtype in (np.float16, np.float32, np.float64)
    if not floats or avals[0].weak_type or not pipeline.use(SPLITS):
        return repairs.repaired(eqn, args)
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    return jax.ffi.ffi_call("tff_xla_split", shapes)(*args)
