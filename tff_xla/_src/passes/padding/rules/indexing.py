"""Reads and writes at computed indices. The true sizes decide what is in range."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Arrays, Shape
from tff_xla._src.passes.padding import arrays, symbols
from tff_xla._src.passes.padding.registry import Op, rule

_Mode = lax.GatherScatterMode
_NOWHERE = np.int32(-(2**30))
# Indices that are padded or moved are neither sorted nor unique.
_NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


def _with_room(op: Op, window: Shape, indexed: Sequence[int]) -> jax.Array:
    """Grows the operand, so that a padded window fits wherever a true one does."""
    shape = list(op.args[0].shape)
    for axis, size in enumerate(op.shapes[0]):
        last = symbols.extremes(size - window[axis])[1] if axis in indexed else 0
        shape[axis] = max(shape[axis], last + op.sizes.bound(window[axis]))
    return arrays.fit(op.args[0], shape)


def _starts(op: Op, starts: Sequence[jax.Array], window: Shape) -> Arrays:
    # JAX cannot batch a `clamp` of scalars in which only the upper limit is batched.
    return [
        lax.min(
            lax.max(np.int32(0), arrays.as_int32(start)), op.sizes.value(size - length)
        )
        for start, size, length in zip(starts, op.shapes[0], window, strict=True)
    ]


def _indices(
    op: Op, window: Shape, indexed: Sequence[int], *, clamp: bool
) -> jax.Array:
    """Clamps the index vectors, or else sends those past the true end nowhere."""
    indices = arrays.as_int32(op.args[1])
    if not indexed:
        return indices
    limits = jnp.stack([op.sizes.value(op.shapes[0][a] - window[a]) for a in indexed])
    limits = arrays.along(limits, indices.shape, indices.ndim - 1)
    if clamp:
        return lax.clamp(np.int32(0), indices, limits)
    return arrays.where(indices <= limits, indices, _NOWHERE)


def _is_static(op: Op, window: Shape, indexed: Sequence[int]) -> bool:
    return not symbols.names_in([(op.shapes[0][a], window[a]) for a in indexed])


@rule("dynamic_slice")
def _dynamic_slice(op: Op) -> Arrays:
    window = op.out_shape
    x = _with_room(op, window, range(len(window)))
    return op.bind(x, *_starts(op, op.args[1:], window))


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Arrays:
    update, window = op.args[1], op.shapes[1]
    x = _with_room(op, window, range(len(window)))
    starts = _starts(op, op.args[2:], window)
    partial = [a for a, size in enumerate(window) if size != op.shapes[0][a]]
    if (real := op.sizes.contents(window, partial)) is not None:
        update = lax.select(real, update, lax.dynamic_slice(x, starts, update.shape))
    return op.bind(x, update, *starts)


@rule("gather")
def _gather(op: Op) -> Arrays | None:
    window, mode = op.params["slice_sizes"], op.params["mode"]
    indexed = op.params["dimension_numbers"].start_index_map
    indices = op.args[1]
    if not _is_static(op, window, indexed):
        if mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
            return None
        # XLA clamps indices that break the promise, and `x[i]` is known for it.
        indices = _indices(op, window, indexed, clamp=mode != _Mode.FILL_OR_DROP)
    return op.bind(_with_room(op, window, indexed), indices, **_NO_PROMISES)


@rule("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul")
@rule("scatter-sub")
def _scatter(op: Op) -> Arrays | None:
    if 0 in (*op.shapes[0], *op.shapes[2]):
        return [op.args[0]]
    numbers = op.params["dimension_numbers"]
    indexed = numbers.scatter_dims_to_operand_dims
    # For each axis of the operand that a window spans, its axis in the updates.
    flat = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    spanned = [a for a in range(len(op.shapes[0])) if a not in flat]
    spans = dict(zip(spanned, numbers.update_window_dims, strict=True))
    window = tuple(
        op.shapes[2][spans[a]] if a in spans else 1 for a in range(len(op.shapes[0]))
    )
    batching = numbers.scatter_indices_batching_dims
    listed = [a for a in range(len(op.shapes[1]) - 1) if a not in batching]
    counts = [op.shapes[1][a] for a in listed]
    # The padding of a window that spans a whole axis lands on padding.
    partial = [spans[a] for a in spans if window[a] != op.shapes[0][a]]
    real = op.sizes.contents(op.shapes[2], partial)
    overwrites = op.name == "scatter" and real is not None
    if (overwrites and math.prod(counts) != 1) or (
        not indexed and symbols.names_in(counts)
    ):
        return None

    clamp = op.params["mode"] == _Mode.CLIP
    if clamp or not _is_static(op, window, indexed):
        indices = _indices(op, window, indexed, clamp=clamp)
    else:
        indices = arrays.as_int32(op.args[1])
    indices = op.sizes.mask(indices, op.shapes[1], _NOWHERE, listed)
    x, updates = _with_room(op, window, indexed), op.args[2]
    if real is not None and not overwrites:
        operation = op.name.removeprefix("scatter-")
        updates = arrays.where(real, updates, arrays.identity(operation, x.dtype))
    [result] = op.bind(x, indices, updates, mode=_Mode.FILL_OR_DROP, **_NO_PROMISES)
    if real is not None and overwrites:
        written = lax.scatter(lax.full(x.shape, False), indices, real, numbers)
        result = lax.select(written, result, x)
    return [result]
