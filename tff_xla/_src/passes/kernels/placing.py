"""The passes that put calls of the kernels into a jaxpr's graph.

All of them want only code with a large product, since elsewhere a call of ours would
cost more than it saves. Their results can be neither differentiated nor mapped.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Aval
from tff_xla._src.passes import scans, thresholds
from tff_xla._src.passes.graph import Graph, Node, Substitute
from tff_xla._src.passes.kernels import (
    contractions,
    convolutions,
    fusion,
    library,
    pools,
    products,
    random_bits,
    reductions,
    sparse,
)
from tff_xla._src.passes.pipeline import GraphPass, Pipeline

_PRODUCTS = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": contractions.dot_general,
}


def is_product(eqn: core.JaxprEqn) -> bool:
    """Tells whether an equation is a product that the kernels should compute."""
    if eqn.primitive.name not in _PRODUCTS:
        return False
    if jaxprs.multiplications(eqn) < thresholds.FEWEST_MULTIPLICATIONS:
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


def _widened(node: Node) -> Callable[..., Any] | None:
    """Multiplies bfloat16 in float32, and rounds the sum, as XLA does too."""
    values = *node.inputs, *node.outputs
    if not is_product(node.eqn) or all(x.aval.dtype == np.float32 for x in values):
        return None

    def product(*factors: jax.Array) -> jax.Array:
        wide = [x.astype(np.float32) for x in factors]
        options = {"preferred_element_type": np.dtype(np.float32)}
        return jaxprs.bind(node.eqn, wide, **options)[0].astype(node.output.aval.dtype)

    return product


def _suits_kernel(node: Node) -> bool:
    """The kernels write only float32, and `WIDENING` may be switched off."""
    return is_product(node.eqn) and node.output.aval.dtype == np.float32


def _skip_zeros(graph: Graph) -> None:
    nodes = filter(_suits_kernel, graph.named("conv_general_dilated"))
    # All are guessed first, since a call hides the equations that say where zeros are.
    densities = {node: list(map(sparse.density, node.inputs)) for node in nodes}
    for node, shares in densities.items():
        if product := sparse.convolution(node, shares):
            product.install(sparse.NAME, fuse=False)


def _place_products(graph: Graph) -> None:
    # In order: a ReLU must be taken over before its gradient is.
    for node in graph.named(*_PRODUCTS, sparse.NAME):
        if isinstance(node.run, sparse.SparseProduct):
            node.run.install()
        elif _suits_kernel(node) and (product := _PRODUCTS[node.name](node)):
            product.install()


def _place_random_bits(graph: Graph) -> None:
    for node in graph.named("random_bits"):
        random_bits.install(node)


def _update_in_place(graph: Graph) -> None:
    for node in graph.named(products.NAME):
        products.update_in_place(node, graph.result)


def _substituting(name: str, substitute: Substitute, *primitives: str) -> GraphPass:
    return GraphPass(name, lambda g: g.expand(substitute, *primitives), is_product)


def _placing(name: str, kernels: Mapping[str, Callable[[Node], None]]) -> GraphPass:
    def apply(graph: Graph) -> None:
        for node in graph.named(*kernels):
            if thresholds.is_large(node.eqn):
                kernels[node.name](node)

    return GraphPass(name, apply, is_product)


SCANS = _substituting("scans", functools.partial(scans.rearranged, is_product), "scan")
WIDENING = _substituting("widening", _widened, *_PRODUCTS)
ANY_AND_ALL = _substituting(
    "any_and_all", reductions.as_maximum, "reduce_and", "reduce_or"
)
TWO_STEP_SUMS = _substituting("two_step_sums", reductions.in_two_steps, "reduce_sum")
SKIPPED_ZEROS = GraphPass("skipped_zeros", _skip_zeros, is_product)
PRODUCTS = GraphPass("product_kernels", _place_products, is_product)
POOLS = _placing(
    "pool_kernels",
    {"reduce_window_max": pools.maximum, "select_and_scatter_add": pools.gradient},
)
RANDOM_BITS = GraphPass("random_kernels", _place_random_bits, is_product)
FUSION = GraphPass("fused_loops", fusion.fuse, is_product)
UPDATES_IN_PLACE = GraphPass("updates_in_place", _update_in_place, is_product)


def fused(
    fn: Callable[[jax.Array], jax.Array], x: jax.Array, pipeline: Pipeline
) -> jax.Array:
    """Returns `fn(x)` through `FUSION`, although it has no product: `x` is large."""
    if not pipeline.use(FUSION):
        return fn(x)
    traced, consts = jaxprs.trace(fn, x)
    graph = Graph(traced.jaxpr, [x], consts)
    fusion.fuse(graph)
    return graph.evaluate(pipeline.rule)[0]
