"""The kernels in the server's code, which goes through no other pass."""

import functools
from collections.abc import Sequence

import jax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.kernels import sorts, splits
from tff_xla._src.passes.pipeline import Pipeline


def rule(pipeline: Pipeline, eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
    """Evaluates an equation of the server's, as a rule for `jaxprs.interpret`."""
    if sorts.SORTS in pipeline.passes:
        if _is_sort(eqn):
            return pipeline.rule(eqn, args)
        if any(map(_is_sort, jaxprs.nested(eqn))):
            same = functools.partial(rule, pipeline)
            return jaxprs.descend(eqn, args, lambda j, x: jaxprs.interpret(j, x, same))
    return splits.split_or_repaired(pipeline, eqn, args)


def _is_sort(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "sort"
