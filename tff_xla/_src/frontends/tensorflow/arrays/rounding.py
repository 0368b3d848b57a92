"""Arithmetic that rounds after each operation, as TensorFlow's does.

XLA fuses a product with a sum, regroups constants and quotients, and divides through
a reciprocal. That changes a last bit, which a floor, a cast or a comparison makes a
whole step, and these may be in later code. An `optimization_barrier` does not serve:
it stops XLA's loop fusion on a GPU, and not a fused multiply-add on a CPU.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tff_xla._src.base import compat
from tff_xla._src.frontends.tensorflow.values import tensors


def rounded(x: jax.Array) -> jax.Array:
    """Returns `x`, such that XLA cannot merge what made it with what uses it."""
    if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating):
        return _rounded_p.bind(x)
    return x


def product(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Returns `x * y`, correctly rounded."""
    return rounded(jnp.multiply(x, y))


@jax.jit
def quotient(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """Returns `x / y`, correctly rounded."""
    x, y = jnp.broadcast_arrays(
        *(jnp.asarray(z, jnp.result_type(x, y)) for z in (x, y))
    )
    # To XLA the divisor must seem to differ for each element. If the sum is NaN, so is
    # the quotient.
    undefined = jnp.isnan(x + y)
    long = [i for i, n in enumerate(x.shape) if tensors.is_symbolic(n) or n > 1]
    for axis in long:
        undefined |= lax.broadcasted_iota(np.int32, x.shape, axis) == -1
    return rounded(x / jnp.where(undefined, np.nan, y))


def _disguised(x: jax.Array) -> jax.Array:
    """An identity that neither XLA nor LLVM knows."""
    return lax.select(x == 0, x + x, x)


_rounded_p = compat.define_primitive(
    "tff_xla_rounded",
    lambda x: x,
    impl=lambda x: x,
    lowering=compat.lower_fun(_disguised, multiple_results=False),
    jvp=lambda xs, tangents: (rounded(*xs), *tangents),
    transpose=lambda cotangent, _: [cotangent],
    batch=lambda xs, axes: (rounded(*xs), *axes),
)
