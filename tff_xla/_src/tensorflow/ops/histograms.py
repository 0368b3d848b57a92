"""Ops that sort values into bins, and count them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects
from tff_xla._src.tensorflow.arrays import rounding
from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import tensors

_BINARY = {"binary_output": False}
_MAX_COMPARED = 64  # Beyond this many boundaries, bisection is quicker.


def _count(
    node: graphs.Node, rows: Any, height: Any, bins: Any, size: Any, weights: Any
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


@op_registry.rule("Bincount", "DenseBincount", defaults=_BINARY)
def _bincount(node: graphs.Node, x: jax.Array, size: Any, weights: Any) -> Any:
    if node.op == "Bincount" or x.ndim < 2:
        return _count(node, None, None, x, size, weights)
    rows = lax.broadcasted_iota(np.int32, x.shape, 0)
    return _count(node, rows, x.shape[0], x, size, weights)


@op_registry.rule("SparseBincount", defaults=_BINARY)
def _sparse_bincount(
    node: graphs.Node, indices: jax.Array, x: jax.Array, shape: Any, *rest: Any
) -> Any:
    if indices.shape[1] == 1:
        return _count(node, None, None, x, *rest)
    return _count(node, indices[:, 0], tensors.shape(shape)[0], x, *rest)


@op_registry.rule("RaggedBincount", defaults=_BINARY)
def _ragged_bincount(node: graphs.Node, splits: Any, x: jax.Array, *rest: Any) -> Any:
    rows = _rank(splits[1:], lax.iota(splits.dtype, x.shape[0]), after_equals=True)
    return _count(node, rows, splits.shape[0] - 1, x, *rest)


@op_registry.rule("HistogramFixedWidth", defaults={"dtype": np.dtype(np.int32)})
def _histogram(node: graphs.Node, x: jax.Array, limits: jax.Array, bins: Any) -> Any:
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


@op_registry.rule("Bucketize")
def _bucketize(node: graphs.Node, x: jax.Array) -> Any:
    dtype = np.float64 if x.dtype == np.float64 else np.float32
    boundaries: Any = np.array(node["boundaries"], dtype)
    if np.any(boundaries[1:] < boundaries[:-1]):
        raise ValueError("Expected sorted boundaries.")
    return _rank(jnp.asarray(boundaries), x.astype(dtype), after_equals=True)


@op_registry.rule("LowerBound", "UpperBound", defaults={"out_type": np.dtype(np.int32)})
def _search_sorted(node: graphs.Node, boundaries: jax.Array, x: jax.Array) -> Any:
    search = jax.vmap(lambda b, x: _rank(b, x, after_equals=node.op == "UpperBound"))
    return search(boundaries, x).astype(node["out_type"])
