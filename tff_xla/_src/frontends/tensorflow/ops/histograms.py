"""Ops that sort values into bins, and count them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_BINARY = {"binary_output": False}
_MAX_COMPARED = 64  # Beyond this many boundaries, bisection is quicker.


def _count(
    node: Node,
    rows: jax.Array | None,
    height: Size | None,
    bins: jax.Array,
    size: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Counts into a vector, or into a matrix where each value has one of `rows`."""
    effects.check(bins >= 0, "Input arr must be non-negative!")
    width = tensors.size(size, "the number of bins")
    shape, where = (width, bins) if rows is None else ((height, width), (rows, bins))
    counts = jnp.zeros(shape, weights.dtype).at[where]
    if node["binary_output"]:
        return counts.set(1, mode="drop")
    weighted = 0 not in weights.shape
    return counts.add(weights.reshape(bins.shape) if weighted else 1, mode="drop")


@rule("Bincount", "DenseBincount", defaults=_BINARY)
def _bincount(
    node: Node, x: jax.Array, size: jax.Array, weights: jax.Array
) -> jax.Array:
    if node.op == "Bincount" or x.ndim < 2:
        return _count(node, None, None, x, size, weights)
    rows = lax.broadcasted_iota(np.int32, x.shape, 0)
    return _count(node, rows, x.shape[0], x, size, weights)


@rule("SparseBincount", defaults=_BINARY)
def _sparse_bincount(
    node: Node, indices: jax.Array, x: jax.Array, shape: jax.Array, *rest: jax.Array
) -> jax.Array:
    if indices.shape[1] == 1:
        return _count(node, None, None, x, *rest)
    return _count(node, indices[:, 0], tensors.shape(shape)[0], x, *rest)


@rule("RaggedBincount", defaults=_BINARY)
def _ragged_bincount(
    node: Node, splits: jax.Array, x: jax.Array, *rest: jax.Array
) -> jax.Array:
    rows = _rank(splits[1:], lax.iota(splits.dtype, x.shape[0]), after_equals=True)
    return _count(node, rows, splits.shape[0] - 1, x, *rest)


@rule("HistogramFixedWidth", defaults={"dtype": np.dtype(np.int32)})
def _histogram(
    node: Node, x: jax.Array, limits: jax.Array, bins: jax.Array
) -> jax.Array:
    count = tensors.integer(bins, "the number of bins")
    low, high = limits.astype(np.float64)
    effects.check(low < high, "value_range should satisfy value_range[0] < [1]")
    effects.check(~jnp.isnan(x), "Histogram values must not contain NaN")
    step = rounding.quotient(high, count) - rounding.quotient(low, count)
    index = jnp.clip(rounding.quotient(x.astype(np.float64) - low, step), 0, count - 1)
    return jnp.zeros(count, node["dtype"]).at[index.astype(np.int32)].add(1)


@functools.partial(jax.jit, static_argnames="after_equals")
def _rank(boundaries: jax.Array, x: jax.Array, *, after_equals: bool) -> jax.Array:
    """Returns where in the sorted vector each of `x` belongs."""
    [count] = boundaries.shape
    if tensors.is_symbolic(count) or count <= _MAX_COMPARED:
        column = x[..., None]
        before = ~(column < boundaries) if after_equals else boundaries < column
        return before.sum(-1, dtype=np.int32)
    if after_equals:
        return jnp.searchsorted(boundaries, x, "right")
    return jnp.where(jnp.isnan(x), 0, jnp.searchsorted(boundaries, x, "left"))


@rule("Bucketize")
def _bucketize(node: Node, x: jax.Array) -> jax.Array:
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    boundaries: np.ndarray = np.array(node["boundaries"], dtype)
    if np.any(boundaries[1:] < boundaries[:-1]):
        raise ValueError("Expected sorted boundaries.")
    return _rank(jnp.asarray(boundaries), x.astype(dtype), after_equals=True)


@rule("LowerBound", "UpperBound", defaults={"out_type": np.dtype(np.int32)})
def _search_sorted(node: Node, boundaries: jax.Array, x: jax.Array) -> jax.Array:
    search = jax.vmap(lambda b, x: _rank(b, x, after_equals=node.op == "UpperBound"))
    return search(boundaries, x).astype(node["out_type"])
