"""Ops on sparse tensors whose results have shapes that XLA can know.

A sparse tensor arrives as three inputs: its indices, its values and its dense shape.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors
from tff_xla._src.passes import effects
from tff_xla._src.values import structures


def _columns(
    indices: jax.Array, shape: Sequence[Size | jax.Array]
) -> tuple[jax.Array, ...]:
    """Returns the indices along each axis, which must be in range."""
    columns = tuple(indices[:, axis] for axis in range(indices.shape[1]))
    for column, size in zip(columns, shape, strict=True):
        inside = (column >= 0) & (column < jnp.asarray(size))
        effects.check(inside, "An index of a sparse tensor is out of bounds")
    return columns


def _positions(indices: jax.Array, shape: Sequence[Size | jax.Array]) -> jax.Array:
    """Returns the entries' positions in row-major order."""
    total = jnp.zeros(indices.shape[0], np.int64)
    for column, size in zip(_columns(indices, shape), shape, strict=True):
        total = total * jnp.asarray(size) + column
    return total


@rule("SparseToDense", defaults={"validate_indices": True})
def _to_dense(
    node: Node, indices: jax.Array, shape: jax.Array, values: Array, default: Array
) -> Array:
    sizes: Any = tensors.shape(shape)
    rows = indices.reshape(*indices.shape, *[1] * (2 - indices.ndim))
    columns = _columns(rows, sizes)
    if node["validate_indices"] and rows.shape[0] != 0:
        order = _positions(rows, sizes)
        previous = lax.pad(order, np.int64(-1), [(1, -1, 0)])
        effects.check(previous < order, "A sparse index is out of order or is repeated")
    if structures.is_text(values):
        known = tensors.static(indices, "the place of a string").reshape(rows.shape)
        dense = np.full(sizes, default, object)
        dense[tuple(known.T)] = values
        return dense
    return jnp.full(sizes, default).at[columns].set(values, mode="drop")


@rule("SparseTensorDenseAdd")
def _add_dense(
    node: Node, indices: jax.Array, values: jax.Array, _: jax.Array, x: jax.Array
) -> jax.Array:
    return x.at[_columns(indices, x.shape)].add(values)


@rule("SparseTensorDenseMatMul", defaults={"adjoint_a": False, "adjoint_b": False})
def _times_dense(
    node: Node, indices: jax.Array, values: jax.Array, shape: jax.Array, x: jax.Array
) -> jax.Array:
    sizes = tensors.shape(shape)
    rows, columns = _columns(indices, sizes)
    if node["adjoint_a"]:
        rows, columns, sizes, values = columns, rows, sizes[::-1], jnp.conj(values)
    if node["adjoint_b"]:
        x = jnp.conj(x.T)
    if not tensors.same_size(sizes[1], x.shape[0]):
        raise ValueError(f"Cannot multiply shapes {sizes} and {x.shape}.")
    product = jnp.zeros((sizes[0], x.shape[1]), x.dtype)
    return product.at[rows].add(values[:, None] * x[columns])


@rule("SparseDenseCwiseAdd", "SparseDenseCwiseDiv", "SparseDenseCwiseMul")
def _with_dense(
    node: Node, indices: jax.Array, values: jax.Array, shape: jax.Array, x: jax.Array
) -> jax.Array:
    columns = _columns(indices, list(shape))[indices.shape[1] - x.ndim :]
    where = (0 if n == 1 else i for i, n in zip(columns, x.shape, strict=True))
    other = jnp.broadcast_to(x[tuple(where)], values.shape)
    return {"Add": lax.add, "Div": lax.div, "Mul": lax.mul}[node.op[-3:]](values, other)


@rule("SparseReduceSum", "SparseReduceMax", defaults={"keep_dims": False})
def _reduce(
    node: Node, indices: jax.Array, values: jax.Array, shape: jax.Array, axis: jax.Array
) -> jax.Array:
    sizes = tensors.shape(shape)
    axes = {np.arange(len(sizes))[a] for a in tensors.integers(axis, "the axis")}
    columns = enumerate(_columns(indices, sizes))
    where = tuple(i * (a not in axes) for a, i in columns)
    result = jnp.zeros(
        [1 if a in axes else n for a, n in enumerate(sizes)], values.dtype
    )
    if node.op == "SparseReduceSum":
        result = result.at[where].add(values)
    else:  # The zeros that are left out do not take part.
        result = result.at[where].set(values).at[where].max(values)
    return result if node["keep_dims"] else result.squeeze(tuple(axes))


@rule("SparseSoftmax")
def _softmax(
    node: Node, indices: jax.Array, values: jax.Array, shape: jax.Array
) -> jax.Array:
    sizes = tensors.shape(shape)
    rows = _columns(indices, sizes)[:-1]
    peaks = jnp.full(sizes[:-1], -np.inf, values.dtype).at[rows].max(values)
    weights = jnp.exp(values - peaks[rows])
    weights /= jnp.zeros_like(peaks).at[rows].add(weights)[rows]
    return weights[jnp.argsort(_positions(indices, sizes))]


@rule("SparseReorder", outputs=("output_indices", "output_values"))
def _reorder(
    node: Node, indices: jax.Array, values: Array, shape: jax.Array
) -> tuple[jax.Array, Array]:
    order: Array = jnp.lexsort(indices.T[::-1])
    if structures.is_text(values):
        order = np.lexsort(tensors.static(indices, "the place of a string").T[::-1])
    return indices[order], values[order]


@rule("SparseReshape", outputs=("output_indices", "output_shape"))
def _reshape(
    node: Node, indices: jax.Array, shape: jax.Array, wanted: jax.Array
) -> tuple[jax.Array, Tensor]:
    old, new = tensors.shape(shape), list(tensors.shape(wanted))
    if -1 in new:
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if not tensors.same_size(math.prod(old), math.prod(new)):
        raise ValueError(f"Cannot reshape a sparse tensor from {old} to {new}.")
    columns = jnp.unravel_index(_positions(indices, old), list(map(jnp.asarray, new)))
    return jnp.stack(columns, -1), tensors.from_sizes(new, np.int64)
