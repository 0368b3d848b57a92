"""Primitives whose padding can reach only the padding of their results."""

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.padding.registry import Op, rule

_COPIES = """
    bitcast_convert_type convert_element_type copy device_put name optimization_barrier
    reduce_precision reshard sharding_constraint stage stop_gradient tff_xla_rounded
    tff_xla_high_word
"""


@rule(*jaxprs.ELEMENTWISE, *_COPIES.split())
def _elementwise(op: Op) -> Arrays:
    return op.bind(*op.args)


@rule("igamma", "igamma_grad_a", "igammac", "regularized_incomplete_beta")
def _iterative(op: Op) -> Arrays:
    # These loop until every element has converged.
    return op.bind(*(op.masked(i, 1) for i in range(len(op.args))))
