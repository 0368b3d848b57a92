"""Copies, and conversions between dtypes."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.ops.operands import Result, cast
from tff_xla._src.frontends.torch.ops.registry import pointwise, rule

pointwise("detach")(lax.stop_gradient)
# The interpreter casts each result.
pointwise("alias", "clone", "lift_fresh_copy", "_to_copy")(lambda x: x)


@pointwise("copy")
def _copy(x: jax.Array, source: jax.Array, _non_blocking: bool) -> jax.Array:
    return jnp.broadcast_to(cast(source, x.dtype), x.shape)


@rule("view.dtype")
def _bits(x: jax.Array, dtype: object, *, result: Result) -> jax.Array:
    if x.dtype.itemsize != result.dtype.itemsize or x.dtype.kind == result.dtype.kind:
        raise NotImplementedError(f"A view of {x.dtype} as {dtype} is not supported.")
    return x.view(result.dtype)
