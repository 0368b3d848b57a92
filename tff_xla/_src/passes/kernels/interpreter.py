"""Evaluates a jaxpr with the kernels where they apply, and the rewrites elsewhere."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Arrays, Aval, Jaxpr
from tff_xla._src.passes import rewrites
from tff_xla._src.passes.kernels import (
    contractions,
    convolutions,
    library,
    pools,
    products,
    reductions,
    scans,
)
from tff_xla._src.passes.kernels.graph import Graph

# XLA makes one kernel of a whole loop of less work than this, unless it calls ours.
_FEWEST_MULTIPLICATIONS = 2**15
_FEWEST_ELEMENTS = 2**10

_PRODUCTS = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": contractions.dot_general,
}
# These are worth a call only beside products.
_OTHERS = {
    "reduce_max": reductions.install,
    "reduce_sum": reductions.install,
    "reduce_window_max": pools.maximum,
    "select_and_scatter_add": pools.gradient,
}


def takes(avals: Sequence[Aval], multiplications: int) -> bool:
    """Tells whether a product of such operands and results is one for the kernels."""
    floats = all(aval.dtype == np.float32 for aval in avals)
    return floats and multiplications >= _FEWEST_MULTIPLICATIONS


def _is_product(eqn: core.JaxprEqn) -> bool:
    if jaxprs.multiplications(eqn) < _FEWEST_MULTIPLICATIONS:
        return False
    # Any other precision names an algorithm, which may round the factors.
    plain = isinstance(eqn.params["precision"], tuple | lax.Precision | None)
    avals = jaxprs.avals([*eqn.invars, *eqn.outvars])
    if not (plain and all(aval.size for aval in avals)):
        return False
    if all(aval.dtype == np.float32 for aval in avals):
        return True
    halves = all(aval.dtype in (np.float32, jnp.bfloat16) for aval in avals)
    return halves and not _suits_bfloat16_hardware(eqn, avals)


def _suits_bfloat16_hardware(eqn: core.JaxprEqn, avals: Sequence[Aval]) -> bool:
    """XLA's library is then faster. Otherwise XLA keeps the weights in float32 too."""
    least = max(2**22, 16 * max(aval.size for aval in avals))
    able = compat.multiplies_bfloat16() and library.status().has_bfloat16
    return able and jaxprs.multiplications(eqn) > least


def _is_large(eqn: core.JaxprEqn) -> bool:
    avals = jaxprs.avals([*eqn.invars, *eqn.outvars])
    floats = all(aval.dtype == np.float32 and aval.size for aval in avals)
    return floats and max(aval.size for aval in avals) >= _FEWEST_ELEMENTS


def _has_products(eqns: Iterable[core.JaxprEqn]) -> bool:
    return any(map(_is_product, eqns))


def evaluate(
    jaxpr: Jaxpr, args: Sequence[Any], consts: Sequence[Any] | None = None
) -> Arrays:
    """Returns the results of `jaxpr`. They can be neither differentiated nor mapped."""
    if not _has_products(jaxprs.walk(jaxpr)):
        return jaxprs.interpret(jaxpr, args, rewrites.evaluate, consts)
    graph = Graph(jaxpr, args, consts, _substitute)
    for node in graph.nodes:
        if node.removed:
            continue
        if node.name in _OTHERS and _is_large(node.eqn):
            _OTHERS[node.name](node)
        elif node.name in _PRODUCTS and _is_product(node.eqn):
            product = _PRODUCTS[node.name](node)
            if product is not None:
                product.install()
    for node in graph.nodes:
        if not node.removed:
            products.update_in_place(node, graph.result)
    return graph.evaluate(_rule)


def _substitute(eqn: core.JaxprEqn) -> Callable[..., Any] | None:
    if eqn.primitive.name == "reduce_sum" and _is_large(eqn):
        return reductions.in_two_steps(eqn)
    if eqn.primitive.name in ("reduce_and", "reduce_or"):
        return reductions.as_maximum(eqn)
    if eqn.primitive.name == "scan" and _has_products(jaxprs.nested(eqn)):
        return scans.rearranged(eqn)
    avals = jaxprs.avals([*eqn.invars, *eqn.outvars])
    if _is_product(eqn) and any(aval.dtype != np.float32 for aval in avals):
        return functools.partial(_widened, eqn)
    return None


def _widened(eqn: core.JaxprEqn, *factors: jax.Array) -> jax.Array:
    """XLA too sums a product of bfloat16 in float32, and then rounds it."""
    wide = [x.astype(np.float32) for x in factors]
    [result] = jaxprs.bind(eqn, wide, preferred_element_type=np.dtype(np.float32))
    return result.astype(jaxprs.avals(eqn.outvars)[0].dtype)


def _rule(eqn: core.JaxprEqn, args: Arrays) -> Sequence[Any]:
    if _has_products(jaxprs.nested(eqn)):
        return jaxprs.descend(eqn, args, evaluate)
    return rewrites.evaluate(eqn, args)
