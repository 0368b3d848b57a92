"""Primitives that combine or order the elements along an axis."""

import numpy as np
from jax import lax

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays, PyTree
from tff_xla._src.passes.padding import arrays
from tff_xla._src.passes.padding.registry import Op, rule


@rule("reduce_and", "reduce_or", "reduce_xor", "reduce_prod", "reduce_sum")
@rule("reduce_max", "reduce_min", "argmax", "argmin")
def _reduce(op: Op) -> Arrays:
    # Ties go to the lowest index, so `argmax` never picks the padding.
    operation = op.name.removeprefix("reduce_").removeprefix("arg")
    fill = arrays.identity(operation, op.avals[0].dtype)
    return op.bind(op.masked(0, fill, op.params["axes"]))


@rule("reduce")
def _custom_reduce(op: Op) -> Arrays:
    axes, count = op.params["dimensions"], len(op.args) // 2
    if (real := op.sizes.contents(op.shapes[0], axes)) is None:
        return op.bind(*op.args)

    # The initial value need not be an identity, so each value says if it is real.
    def combine(left: PyTree, right: PyTree) -> PyTree:
        (left_real, xs), (right_real, ys) = left, right
        both = jaxprs.interpret(op.params["jaxpr"], [*xs, *ys])
        return left_real | right_real, [
            lax.select(left_real, lax.select(right_real, z, x), y)
            for x, y, z in zip(xs, ys, both, strict=True)
        ]

    operands, initial = list(op.args[:count]), list(op.args[count:])
    return lax.reduce((real, operands), (np.True_, initial), combine, axes)[1]


@rule("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum")
def _cumulative(op: Op) -> Arrays:
    if not op.params["reverse"]:
        return op.bind(*op.args)
    fill = arrays.identity(op.name.removeprefix("cum"), op.avals[0].dtype)
    return op.bind(op.masked(0, fill, [op.params["axis"]]))


@rule("sort")
def _sort(op: Op) -> Arrays:
    if (real := op.sizes.contents(op.shapes[0], [op.params["dimension"]])) is None:
        return op.bind(*op.args)
    if len(op.args) == 1 and op.avals[0].dtype == np.float32:
        # NaN sorts last, and our kernel takes only one operand.
        return op.bind(arrays.where(real, op.args[0], np.float32(np.nan)))
    return op.bind(~real, *op.args, num_keys=op.params["num_keys"] + 1)[1:]


@rule("top_k")
def _top_k(op: Op) -> Arrays:
    axis = op.params.get("axis", len(op.shapes[0]) - 1)
    x = op.masked(0, arrays.identity("max", op.avals[0].dtype), [axis])
    # Only a stable `top_k` prefers real elements to padding that equals them.
    return op.bind(x, **({"is_stable": True} if "is_stable" in op.params else {}))
