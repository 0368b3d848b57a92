"""The route for an equation without a rule: one branch for each exact size."""

import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import ArrayLike, Arrays
from tff_xla._src.passes.padding import arrays, ranges, registry, symbols

MAX_CASES = 256


def switch(op: registry.Op) -> Arrays:
    """Crops the operands, applies the primitive and pads the results."""
    names = sorted(symbols.names_in([op.avals, op.out_avals, *op.params.values()]))
    counts = [symbols.bound_of(name) for name in names]
    if math.prod(counts) > (limit := ranges.allowed(MAX_CASES)):
        raise errors.NotCompilableError(
            f"`{op.name}` works along an axis whose size varies, over more than "
            f"{limit} sizes"
        )
    branches = [
        functools.partial(_branch, op, dict(zip(names, case, strict=True)))
        for case in itertools.product(*(range(1, count + 1) for count in counts))
    ]
    index: ArrayLike = np.int32(0)  # Of the run-time sizes, in `itertools.product`.
    for name, count in zip(names, counts, strict=True):
        index = index * count + (op.sizes.values[name] - 1)
    return lax.switch(index, branches, *op.args)


def _branch(op: registry.Op, case: dict[str, int], *args: jax.Array) -> Arrays:
    def concrete(value: Any) -> Any:
        return symbols.substitute(value, lambda s: int(symbols.evaluate(s, case.get)))

    cropped = list(map(arrays.fit, args, concrete(op.shapes)))
    params = {name: concrete(value) for name, value in op.params.items()}
    results = jaxprs.bind(op.eqn, cropped, **params)
    shapes = [op.sizes.bounds(aval.shape) for aval in op.out_avals]
    return list(map(arrays.fit, results, shapes))
