"""Evaluates a jaxpr with the kernels where they apply, and the rewrites elsewhere."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs, rewrites
from tff_xla._src.kernels import contractions, convolutions, pools, products
from tff_xla._src.kernels.graph import Graph
from tff_xla._src.types import Arrays, Aval, Jaxpr

# XLA makes one kernel of a whole loop of less work than this, unless it calls ours.
_FEWEST_MULTIPLICATIONS = 2**15
_FEWEST_ELEMENTS = 2**10

_PRODUCTS = {
    "dot_general": contractions.dot_general,
    "conv_general_dilated": convolutions.convolution,
    "reduce_sum": contractions.reduce_sum,
}
_POOLS = {"reduce_window_max": pools.maximum, "select_and_scatter_add": pools.gradient}


def takes(avals: Sequence[Aval], multiplications: int) -> bool:
    """Tells whether a product of such operands and results is one for the kernels."""
    return multiplications >= _FEWEST_MULTIPLICATIONS and _are_floats(avals)


def _are_floats(avals: Sequence[Aval]) -> bool:
    return all(aval.dtype == np.float32 and 0 not in aval.shape for aval in avals)


def _is_product(eqn: core.JaxprEqn) -> bool:
    if not (multiplications := jaxprs.multiplications(eqn)):
        return False
    # Any other precision names an algorithm, which may round the factors.
    plain = isinstance(eqn.params["precision"], tuple | lax.Precision | None)
    return plain and takes(jaxprs.avals([*eqn.invars, *eqn.outvars]), multiplications)


def _is_large(eqn: core.JaxprEqn) -> bool:
    avals = jaxprs.avals([*eqn.invars, *eqn.outvars])
    largest = max(math.prod(aval.shape) for aval in avals)
    return largest >= _FEWEST_ELEMENTS and _are_floats(avals)


def evaluate(
    jaxpr: Jaxpr,
    args: Sequence[Any],
    consts: Sequence[Any] | None = None,
    *,
    threads: int,
) -> Arrays:
    """Returns the results of `jaxpr`. They can be neither differentiated nor mapped.

    A large kernel shares its work among up to `threads` threads.
    """
    if not any(map(_is_product, jaxprs.walk(jaxpr))):
        return jaxprs.interpret(jaxpr, args, rewrites.evaluate, consts)
    graph = Graph(jaxpr, args, consts)
    for node in graph.nodes:
        if node.removed:
            continue
        if node.name in _POOLS and _is_large(node.eqn):
            _POOLS[node.name](node, threads)
        elif node.name in _PRODUCTS:
            worthy = _is_large if node.name == "reduce_sum" else _is_product
            if worthy(node.eqn) and (product := _PRODUCTS[node.name](node)):
                product.install(threads)
    for node in graph.nodes:
        if not node.removed:
            products.update_in_place(node, graph.result)

    def rule(eqn: core.JaxprEqn, args: Arrays) -> Sequence[Any]:
        if any(map(_is_product, jaxprs.nested(eqn))):
            inside = functools.partial(evaluate, threads=threads)
            return jaxprs.descend(eqn, args, inside)
        return rewrites.evaluate(eqn, args)

    return graph.evaluate(rule)
