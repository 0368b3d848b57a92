"""Buffers as large as a table, which take much of a round to fill."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.pipeline import Pass, Pipeline

BUFFERS = Pass("buffer_kernel")


def new(
    shapes: Sequence[jax.ShapeDtypeStruct], pipeline: Pipeline, *, cleared: bool
) -> Arrays:
    """Returns arrays of zeros if `cleared`, and otherwise of any contents.

    `lax.empty` would not serve, since on a CPU it writes zeros too.
    """
    if shapes and pipeline.use(BUFFERS):
        # One call makes all, since XLA would merge equal calls and copy the result.
        call = jax.ffi.ffi_call("tff_xla_buffers", shapes)
        return list(call(plan=np.array([cleared], np.int32)))
    return [jnp.zeros(x.shape, x.dtype) for x in shapes]
