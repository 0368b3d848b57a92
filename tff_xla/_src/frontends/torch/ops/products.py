"""Products of matrices."""

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule

rule("mm.default", "bmm.default", "matmul", "mv", "dot")(jnp.matmul)


@layout_rule("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> jax.Array:
    summed = layouts.order_of(weight).index(weight.ndim - 1)
    numbers = ((x.ndim - 1,), (summed,)), ((), ())
    y = lax.dot_general(layouts.plain(x), layouts.array_of(weight), numbers)
    return y if bias is None else y + layouts.plain(bias)


@rule("bilinear")
def _bilinear(
    x: jax.Array, y: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    product = jnp.einsum("...i,oij,...j->...o", x, weight, y, optimize=[(0, 1), (0, 1)])
    return product if bias is None else product + bias


@rule("addmm.default", "baddbmm.default", "addmv")
def _added(
    bias: jax.Array, x: jax.Array, y: jax.Array, *, beta: float = 1, alpha: float = 1
) -> jax.Array:
    product = x @ y if alpha == 1 else alpha * (x @ y)
    if beta == 0:  # PyTorch then ignores a NaN in the bias.
        return product
    return product + (bias if beta == 1 else beta * bias)
