"""Matrix products."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from tff_xla._src.passes.pipeline import Rewrite
from tff_xla._src.passes.rewrites.layouts import laid_out

Dot = Callable[..., jax.Array]

_SMALLEST = 2**14  # Elements of the matrix; below it, transposing costs little.
_PLAIN = (((1,), (0,)), ((), ()))


def _product(a: jax.Array, b: jax.Array, **params: Any) -> jax.Array | None:
    contracted, (batch, _) = params["dimension_numbers"]
    if batch or a.dtype != b.dtype:
        return None
    options = {name: params[name] for name in ("precision", "preferred_element_type")}
    dot: Dot = functools.partial(lax.dot_general, **options)
    count = len(contracted[0])
    if (a.ndim, b.ndim, count) == (2, 2, 1):
        return _of_matrices(a, b, contracted[0][0], contracted[1][0], dot)
    if count > 1 and tuple(contracted[0]) == tuple(contracted[1]) == (*range(count),):
        # A weight's gradient. XLA would transpose `a`, and all that is fused into it.
        rows = math.prod(a.shape[:count])
        flat = [laid_out(x).reshape(rows, -1) for x in (a, b)]
        product = dot(*flat, (((0,), (0,)), ((), ())))
        return product.reshape(a.shape[count:] + b.shape[count:])
    return None


def _of_matrices(
    a: jax.Array, b: jax.Array, left: int, right: int, dot: Dot
) -> jax.Array | None:
    """`left` and `right` are the axes that are summed over."""
    depth, sides = a.shape[left], sorted([a.shape[1 - left], b.shape[1 - right]])
    if (left, right) != (1, 0) and depth <= 128 and sides[0] <= 32 and sides[1] <= 128:
        # XLA inlines a product this small, but calls a library if a side is transposed.
        a, b = a if left else laid_out(a.T), laid_out(b.T) if right else b
        return laid_out(dot(a, b, _PLAIN))
    copied = 2 * (a.size + len(a) * len(b))
    if (left, right) == (1, 1) and b.size >= max(_SMALLEST, copied):
        # For `g @ w.T`, XLA copies `w` transposed. Transposing a small `g` is cheaper.
        return laid_out(dot(b, laid_out(a.T), _PLAIN)).T
    return None


TRANSPOSED_PRODUCTS = Rewrite("transposed_products", {"dot_general": _product})
