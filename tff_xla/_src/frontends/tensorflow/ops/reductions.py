"""Ops that combine or rank the elements along axes."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

Axes = tuple[int, ...]


def _distinct_axes(axes: jax.Array, rank: int) -> Axes:
    """Returns the axes that a tensor lists, counted from the front."""
    listed = tensors.integers(axes, "the axis")
    if any(not -rank <= axis < rank for axis in listed):
        raise ValueError(f"Invalid reduction dimension {listed} for rank {rank}.")
    if len({axis % rank for axis in listed}) < len(listed):
        raise ValueError(f"Axes contains duplicate dimension: {listed}.")
    return tuple(axis % rank for axis in listed)


def _widened(x: jax.Array) -> jax.Array:
    """Sums in 16 bits lose most of their terms."""
    return x.astype(np.float32) if x.dtype in (np.float16, jnp.bfloat16) else x


def _sum(x: jax.Array, axes: Axes) -> jax.Array:
    return lax.reduce_sum(_widened(x), axes)


def _mean(x: jax.Array, axes: Axes) -> jax.Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind in "iu":
        total = _sum(x.astype(f"{x.dtype.kind}8"), axes)
        return lax.div(total, jnp.maximum(tensors.scalar(count, total.dtype), 1))
    total = _sum(x, axes)
    return rounding.quotient(total, tensors.scalar(count, total.dtype))


_REDUCTIONS: dict[str, Callable[[jax.Array, Axes], jax.Array]] = {
    "All": lax.reduce_and,
    "Any": lax.reduce_or,
    "EuclideanNorm": lambda x, axes: jnp.sqrt(
        _sum(rounding.product(x, jnp.conj(x)), axes)
    ),
    "Max": lax.reduce_max,
    "Mean": _mean,
    "Min": lax.reduce_min,
    "Prod": lax.reduce_prod,
    "Sum": _sum,
}


@rule(*_REDUCTIONS, defaults={"keep_dims": False})
def _reduce(node: Node, x: jax.Array, axis: jax.Array) -> jax.Array:
    axes = _distinct_axes(axis, x.ndim)
    if not axes and node.op != "EuclideanNorm":
        return x
    result = rounding.rounded(_REDUCTIONS[node.op](x, axes).astype(x.dtype))
    return jnp.expand_dims(result, axes) if node["keep_dims"] else result


@rule("ArgMax", "ArgMin", defaults={"output_type": np.dtype(np.int64)})
def _arg_extreme(node: Node, x: jax.Array, dimension: jax.Array) -> jax.Array:
    [axis] = _distinct_axes(dimension, x.ndim)
    effects.check(x.shape[axis] != 0, f"Reduction axis {axis} is empty")
    if x.shape[axis] == 0:
        return jnp.zeros(x.shape[:axis] + x.shape[axis + 1 :], node["output_type"])
    largest = node.op == "ArgMax"
    if jnp.issubdtype(x.dtype, jnp.floating):
        # TensorFlow starts from the worst finite number, and NaN never beats it.
        worst = jnp.finfo(x.dtype).min if largest else jnp.finfo(x.dtype).max
        x = jnp.where(x > worst if largest else x < worst, x, worst)
    return (lax.argmax if largest else lax.argmin)(x, axis, node["output_type"])


_CUMULATIVE: dict[str, tuple[Callable[..., jax.Array], float]] = {
    "Cumsum": (lax.cumsum, 0),
    "Cumprod": (lax.cumprod, 1),
    "CumulativeLogsumexp": (lax.cumlogsumexp, -np.inf),
}


@rule(*_CUMULATIVE, defaults={"exclusive": False, "reverse": False})
def _cumulative(node: Node, x: jax.Array, dimension: jax.Array) -> jax.Array:
    [axis] = _distinct_axes(dimension, x.ndim)
    accumulate, identity = _CUMULATIVE[node.op]
    if node["exclusive"] and x.shape[axis] != 0:
        step = -1 if node["reverse"] else 1
        shift = [(step, -step, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)]
        x = lax.pad(x, np.array(identity, x.dtype), shift)
    return accumulate(x, axis, node["reverse"])


@rule(
    "TopK",
    "TopKV2",
    outputs=("values", "indices"),
    defaults={"index_type": np.dtype(np.int32)},
)
def _top_k(
    node: Node, x: jax.Array, k: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    count: Any = node["k"] if k is None else tensors.size(k, "k")
    # XLA ranks -0.0 below 0.0, where TensorFlow sees a tie.
    indices = lax.top_k(jnp.where(x == 0, 0, x), count)[1]
    values = jnp.take_along_axis(x, indices, -1, mode="clip")
    return values, indices.astype(node["index_type"])


@rule("InTopK", "InTopKV2")
def _in_top_k(
    node: Node, scores: jax.Array, targets: jax.Array, k: jax.Array | None = None
) -> jax.Array:
    chosen = targets[:, None] == lax.broadcasted_iota(targets.dtype, scores.shape, 1)
    own = jnp.where(chosen, scores, 0).sum(1, keepdims=True)
    fits = (scores > own).sum(1, dtype=np.int32) < (node["k"] if k is None else k)
    return fits & chosen.any(1) & jnp.isfinite(scores).all(1)


@rule("NthElement", defaults={"reverse": False})
def _nth_element(node: Node, x: jax.Array, n: jax.Array) -> jax.Array:
    rank = tensors.size(n, "the rank")
    if not 0 <= rank < x.shape[-1]:
        raise ValueError(f"There is no element {rank} among {x.shape[-1]}.")
    return jnp.sort(x)[..., x.shape[-1] - 1 - rank if node["reverse"] else rank]
