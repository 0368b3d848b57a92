"""The kernels in the server's code, which goes through no other pass."""

import functools
from collections.abc import Sequence

import jax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.kernels import philox, sorts, splits
from tff_xla._src.passes.pipeline import Pipeline

_REWRITES = (philox.PHILOX, sorts.SORTS)


def rule(pipeline: Pipeline, eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
    """Evaluates an equation of the server's, as a rule for `jaxprs.interpret`."""
    names = {
        name for each in _REWRITES if each in pipeline.passes for name in each.rules
    }
    if eqn.primitive.name in names:
        return pipeline.rule(eqn, args)
    if names and any(inner.primitive.name in names for inner in jaxprs.nested(eqn)):
        same = functools.partial(rule, pipeline)
        return jaxprs.descend(eqn, args, lambda j, x: jaxprs.interpret(j, x, same))
    return splits.split_or_repaired(pipeline, eqn, args)
