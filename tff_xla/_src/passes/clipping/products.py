"""Finds the products that make one gradient for each example, and their factors."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Shape, Value

NAMES = "conv_general_dilated", "dot_general"
FEWEST_ELEMENTS = 2**18  # Smaller gradients stay in the cache.
LEAST_SAVING = 2  # The gradients' size over that of their factors.


@dataclasses.dataclass(frozen=True)
class Product:
    """`value` has a gradient for each example along `axis`."""

    node: Node
    value: Value
    axis: int
    # From the node's inputs to two arrays `[examples, positions, ...]`.
    factors: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
    # Transposes the product of one example's factors into the layout of `value`.
    order: Shape


def is_large(eqn: core.JaxprEqn) -> bool:
    """Tells whether it is a batch of products whose factors are far smaller."""
    if eqn.primitive.name not in NAMES:
        return False
    a, b, result = jaxprs.avals([*eqn.invars, *eqn.outvars])
    if not a.dtype == b.dtype == result.dtype in (np.float32, np.float64):
        return False
    # Any other precision names an algorithm, which may round the factors.
    if not isinstance(eqn.params["precision"], tuple | lax.Precision | None):
        return False
    if eqn.primitive.name == "dot_general":
        batch = eqn.params["dimension_numbers"][1][0]
        examples, stored = a.shape[batch[0]] if len(batch) == 1 else 0, a.size + b.size
    else:
        rows, _, out = eqn.params["dimension_numbers"]
        taps = math.prod(result.shape[axis] for axis in out[2:])
        examples = eqn.params["feature_group_count"] if len(out) > 2 else 0
        width = result.shape[out[1]] // eqn.params["feature_group_count"]
        stored = b.size + b.size // max(width, 1) * taps * a.shape[rows[0]]
    least = max(FEWEST_ELEMENTS, LEAST_SAVING * stored)
    return examples > 1 and min(a.size, b.size) > 0 and result.size >= least


def of(node: Node) -> Product | None:
    if not is_large(node.eqn):
        return None
    return _of_dense(node) if node.name == "dot_general" else _of_convolution(node)


def _of_dense(node: Node) -> Product:
    summed, batch = node.params["dimension_numbers"]

    def factor(x: jax.Array, side: int) -> jax.Array:
        first = *batch[side], *summed[side]
        x = jnp.moveaxis(x, first, range(len(first)))
        return x.reshape(len(x), -1, *x.shape[len(first) :])

    order = tuple(range(len(node.output.shape) - 1))
    return Product(
        node, node.output, 0, lambda a, b: (factor(a, 0), factor(b, 1)), order
    )


def _of_convolution(node: Node) -> Product | None:
    """`vmap` makes each example a group, and then splits the result's features."""
    rows, axis, *taps = node.params["dimension_numbers"].out_spec
    shape, examples = node.output.shape, node.params["feature_group_count"]
    if not (user := patterns.splitting(node.output, axis, examples)):
        return None
    factors = functools.partial(_patches, node.params, [shape[i] for i in taps])
    order = tuple(np.argsort([*taps, rows, axis]).tolist())
    return Product(node, user.output, axis, factors, order)


def _patches(
    params: Any, taps: list[int], x: jax.Array, g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the input's patch at each position, and the cotangent there.

    A kernel's gradient is itself a convolution. Its batch is the channels of the
    layer's input `x`, and its window is the cotangent `g`.
    """
    (channels, grouped, *space), (out, summed, *window), _ = params["dimension_numbers"]
    examples = params["feature_group_count"]
    x, g = x.transpose(grouped, *space, channels), g.transpose(summed, *window, out)
    x, index = jaxprs.flattened(x, params, g.shape[1:-1], taps)
    x = x.at[:, index].get(mode="promise_in_bounds")
    g = g.reshape(-1, examples, g.shape[-1] // examples).swapaxes(0, 1)
    return x.reshape(*g.shape[:2], *taps, x.shape[-1]), g
