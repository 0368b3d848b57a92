"""Matrix products."""

import functools
import math
from typing import Any

from jax import lax

from tff_xla._src.rewrites import table

_SMALLEST = 2**14  # Elements of the matrix; below it, transposing costs little.
_PLAIN = (((1,), (0,)), ((), ()))


@table.rule("dot_general")
def _product(a: Any, b: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    contracted, (batch, _) = dimension_numbers
    if batch or a.dtype != b.dtype:
        return None
    dot: Any = functools.partial(
        lax.dot_general,
        precision=params["precision"],
        preferred_element_type=params["preferred_element_type"],
    )
    count = len(contracted[0])
    if (a.ndim, b.ndim, count) == (2, 2, 1):
        return _of_matrices(a, b, contracted[0][0], contracted[1][0], dot)
    if count > 1 and tuple(contracted[0]) == tuple(contracted[1]) == (*range(count),):
        # A weight's gradient. XLA would transpose `a`, and all that is fused into it.
        rows = math.prod(a.shape[:count])
        flat = [table.laid_out(x).reshape(rows, -1) for x in (a, b)]
        product = dot(*flat, (((0,), (0,)), ((), ())))
        return product.reshape(a.shape[count:] + b.shape[count:])
    return None


def _of_matrices(a: Any, b: Any, left: int, right: int, dot: Any) -> Any:
    """`left` and `right` are the axes that are summed over."""
    depth, sides = a.shape[left], sorted([a.shape[1 - left], b.shape[1 - right]])
    if (left, right) != (1, 0) and depth <= 128 and sides[0] <= 32 and sides[1] <= 128:
        # XLA inlines a product this small, but calls a library if a side is transposed.
        a, b = a if left else table.laid_out(a.T), table.laid_out(b.T) if right else b
        return table.laid_out(dot(a, b, _PLAIN))
    if (left, right) == (1, 1) and b.size >= max(
        _SMALLEST, 2 * (a.size + len(a) * len(b))
    ):
        # For `g @ w.T`, XLA copies `w` transposed. Transposing a small `g` is cheaper.
        return table.laid_out(dot(b, table.laid_out(a.T), _PLAIN)).T
    return None
