"""Reads and writes at indices. An index out of range raises, as on a CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import moves_strings
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects
from tff_xla._src.values import structures

_POLICY = {"bad_indices_policy": ""}
_ROW_UPDATES: dict[str, Callable[..., jax.Array]] = {
    "InplaceAdd": lax.scatter_add,
    "InplaceSub": lax.scatter_sub,
    "InplaceUpdate": lax.scatter,
}
_SCATTERS: dict[str, Callable[..., jax.Array]] = {
    "TensorScatterAdd": lax.scatter_add,
    "TensorScatterSub": lax.scatter_sub,
    "TensorScatterMin": lax.scatter_min,
    "TensorScatterMax": lax.scatter_max,
}


def _check(node: Node, indices: Array, sizes: Sequence[Any]) -> None:
    """Checks indices, which are vectors if there are several `sizes`."""
    if "bad_indices_policy" in node and node["bad_indices_policy"] == "IGNORE":
        return
    # Constant indices leave no check in the program.
    if isinstance(constant := tensors.origin(indices), np.ndarray):
        indices = constant
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    for axis, size in enumerate(sizes):
        index = indices[..., axis] if len(sizes) > 1 else indices
        bound = f"[0, {size})"
        if tensors.is_symbolic(size):
            index, bound = jnp.asarray(index), "its axis"
        inside = (index >= 0) & (index < size)
        effects.check(inside, f"An index is not in {bound}, in {node}.")


@rule("Gather", "GatherV2", defaults={"batch_dims": 0})
@moves_strings
def _gather(
    node: Node, x: jax.Array, indices: jax.Array, along: jax.Array | None = None
) -> jax.Array:
    axis = 0 if along is None else tensors.integer(along, "the axis")
    batch = node["batch_dims"] + (indices.ndim if node["batch_dims"] < 0 else 0)
    axis += x.ndim if axis < 0 else 0
    if not 0 <= batch <= axis < x.ndim:
        raise ValueError(f"Cannot gather along axis {axis} of the shape {x.shape}.")
    if 0 not in x.shape[axis + 1 :]:
        _check(node, indices, [x.shape[axis]])
    if x.size == 0:
        shape = (*x.shape[:axis], *indices.shape[batch:], *x.shape[axis + 1 :])
        return jnp.zeros(shape, x.dtype)
    take = functools.partial(jnp.take, axis=axis - batch, mode="clip")
    for _ in range(batch):
        take = jax.vmap(take)  # type: ignore[assignment]
    return take(x, indices.astype(jnp.promote_types(indices.dtype, np.int32)))


@rule("GatherNd", defaults=_POLICY)
@moves_strings
def _gather_nd(node: Node, x: jax.Array, indices: jax.Array) -> jax.Array:
    *outer, depth = indices.shape
    _check(node, indices, x.shape[:depth])
    shape, indexed = (*outer, *x.shape[depth:]), tuple(range(depth))
    if x.size == 0:
        return jnp.zeros(shape, x.dtype)
    if depth == 0:
        return jnp.broadcast_to(x, shape)
    inner = tuple(range(len(outer), len(shape)))
    return lax.gather(
        x,
        indices,
        lax.GatherDimensionNumbers(inner, indexed, indexed),
        (1,) * depth + x.shape[depth:],
        mode="fill" if node["bad_indices_policy"] == "IGNORE" else "clip",
        fill_value=False if x.dtype == bool else 0,
    )


def _scatter(
    node: Node,
    combine: Callable[..., jax.Array],
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
) -> jax.Array:
    depth = indices.shape[-1] if indices.ndim > 1 else 1
    _check(node, indices, x.shape[:depth])
    if x.size == 0 or updates.size == 0:
        return x
    if indices.ndim == 1:
        indices = indices[:, None]
    updates = updates.reshape(*indices.shape[:-1], *x.shape[depth:])
    inner, indexed = tuple(range(indices.ndim - 1, updates.ndim)), tuple(range(depth))
    numbers = lax.ScatterDimensionNumbers(inner, indexed, indexed)
    if x.dtype == bool and combine is lax.scatter_add:
        combine = lax.scatter_max
    return combine(x, indices, updates, numbers, mode="drop")


@rule(*_SCATTERS)
def _tensor_scatter(node: Node, x: Any, indices: jax.Array, updates: Any) -> Array:
    if structures.is_text(x):
        raise NotImplementedError("Strings can only be overwritten.")
    return _scatter(node, _SCATTERS[node.op], x, indices, updates)


@rule("TensorScatterUpdate")
@moves_strings
def _update(node: Node, *inputs: jax.Array) -> jax.Array:
    return _scatter(node, lax.scatter, *inputs)


@rule(*_ROW_UPDATES)
def _update_rows(
    node: Node, x: jax.Array, rows: jax.Array, updates: jax.Array
) -> jax.Array:
    if x.shape[0] == 0:
        return x
    return _scatter(node, _ROW_UPDATES[node.op], x, rows % x.shape[0], updates)


@rule("ScatterNd")
def _scatter_nd(
    node: Node, indices: Any, updates: jax.Array, sizes: jax.Array
) -> Array:
    shape: Any = tensors.shape(sizes)
    if not structures.is_text(updates):
        zeros = jnp.zeros(shape, updates.dtype)
        return _scatter(node, lax.scatter_add, zeros, indices, updates)
    indices = tensors.static(indices, "where strings go")
    indices = indices[:, None] if indices.ndim == 1 else indices
    _check(node, indices, shape[: indices.shape[-1]])
    result = np.full(shape, b"", object)
    for place in np.ndindex(indices.shape[:-1]):  # Adding strings joins them.
        if all(0 <= i < n for i, n in zip(indices[place], shape, strict=False)):
            result[tuple(indices[place])] += updates[place]
    return result
