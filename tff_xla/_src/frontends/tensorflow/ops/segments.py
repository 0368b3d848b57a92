"""Ops that combine the rows that share a segment id, and their gradients."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_KINDS = ("Sum", "Prod", "Max", "Min")
_SPARSE_KINDS = ("Sum", "Mean", "SqrtN")


def _kind(node: Node) -> str:
    return next(kind for kind in (*_KINDS, *_SPARSE_KINDS) if kind in node.op)


def _reduce(
    kind: str, x: jax.Array, ids: jax.Array, count: Size, start: float | None = None
) -> jax.Array:
    """Drops the rows whose id is negative."""
    if x.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"data.shape {x.shape} does not start with {ids.shape}.")
    effects.check(ids < tensors.scalar(count), "segment_ids is out of range")
    shape = (count, *x.shape[ids.ndim :])
    if kind in ("Mean", "SqrtN"):
        total = _reduce("Sum", x, ids, count)
        return rounding.quotient(total, _divisors(kind, x, ids, count))
    if start is None and kind in ("Max", "Min"):
        limits: Any = (jnp.iinfo if x.dtype.kind in "iu" else jnp.finfo)(x.dtype)
        start = limits.min if kind == "Max" else limits.max
    elif start is None:
        start = kind == "Prod"
    method = {"Sum": "add", "Prod": "multiply"}.get(kind, kind.lower())
    update = getattr(jnp.full(shape, start, x.dtype).at[ids], method)
    return update(x, mode="drop", wrap_negative_indices=False)


def _sizes(x: jax.Array, ids: jax.Array, count: Size) -> jax.Array:
    """Returns the number of rows in each segment, ready to broadcast against `x`."""
    sizes = jnp.zeros(count, np.int32).at[ids].add(1, mode="drop")
    return sizes.reshape(count, *[1] * (x.ndim - 1))


def _divisors(kind: str, x: jax.Array, ids: jax.Array, count: Size) -> jax.Array:
    sizes = jnp.maximum(_sizes(x, ids, count), 1).astype(x.dtype)
    if kind == "Sum":
        return jnp.ones_like(sizes)
    return jnp.sqrt(sizes) if kind == "SqrtN" else sizes


def _count(ids: jax.Array, *given: jax.Array) -> Size:
    """Returns the number of segments, for ids that must be sorted."""
    effects.check(ids >= 0, "segment ids must be >= 0")
    effects.check(ids == lax.cummax(ids), "segment ids are not increasing")
    if given:
        return tensors.size(given[0], "the number of segments")
    return int(tensors.static(ids, "the number of segments").max(initial=-1)) + 1


def _rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    inside = (indices >= 0) & (indices < tensors.scalar(x.shape[0]))
    effects.check(inside, "An index of a sparse segment op is out of range")
    if x.shape[0] == 0:
        return jnp.zeros(indices.shape + x.shape[1:], x.dtype)
    return jnp.take(x, indices, axis=0, mode="clip")


@rule(*(f"UnsortedSegment{kind}" for kind in _KINDS))
def _unsorted(node: Node, x: jax.Array, ids: jax.Array, count: jax.Array) -> jax.Array:
    return _reduce(_kind(node), x, ids, tensors.size(count, "the number of segments"))


@rule(*(f"Segment{kind}" for kind in (*_KINDS, "Mean")))
def _sorted(node: Node, x: jax.Array, ids: jax.Array) -> jax.Array:
    kind, count = _kind(node), _count(ids)
    if kind == "Mean" and x.dtype.kind in "iu":
        total = _reduce("Sum", x, ids, count)
        return lax.div(*jnp.broadcast_arrays(total, _divisors(kind, x, ids, count)))
    if kind not in ("Max", "Min"):
        return _reduce(kind, x, ids, count)
    # Unlike the unsorted ops, these do not start from the worst finite number.
    start = None if x.dtype.kind in "iu" else -np.inf if kind == "Max" else np.inf
    return jnp.where(_sizes(x, ids, count) > 0, _reduce(kind, x, ids, count, start), 0)


@rule(*(f"SparseSegment{k}{v}" for k in _SPARSE_KINDS for v in ("", "WithNumSegments")))
def _sparse(
    node: Node, x: jax.Array, indices: jax.Array, ids: jax.Array, *given: jax.Array
) -> jax.Array:
    return _reduce(_kind(node), _rows(x, indices), ids, _count(ids, *given))


def _row_gradients(node: Node, grad: jax.Array, ids: jax.Array) -> jax.Array:
    return _rows(grad / _divisors(_kind(node), grad, ids, grad.shape[0]), ids)


@rule(*(f"SparseSegment{kind}Grad" for kind in _SPARSE_KINDS))
def _sparse_gradient(
    node: Node, grad: jax.Array, indices: jax.Array, ids: jax.Array, rows: jax.Array
) -> jax.Array:
    count = tensors.size(rows, "the number of rows")
    return _reduce("Sum", _row_gradients(node, grad, ids), indices, count)


@rule(
    *(f"SparseSegment{kind}GradV2" for kind in _SPARSE_KINDS),
    outputs=("output", "sorted_unique_indices"),
)
def _sparse_gradient_as_slices(
    node: Node, grad: jax.Array, indices: jax.Array, ids: jax.Array, rows: jax.Array
) -> tuple[jax.Array, np.ndarray]:
    known = tensors.static(indices, "the number of distinct rows")
    distinct, slots = np.unique(known, return_inverse=True)
    gradients = _row_gradients(node, grad, ids)
    return _reduce("Sum", gradients, jnp.asarray(slots), len(distinct)), distinct
