"""Results whose length depends on the data, as padded arrays of the largest length.

The evaluator traces the rest of the function for a symbolic length, as it does for a
batch from an iterator.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.interpreter import nested_trace
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    intervals,
    to_jax,
    varying_dims,
)
from tff_xla._src.frontends.tensorflow.values.tensor_list import LONGEST
from tff_xla._src.frontends.tensorflow.values.varying_dims import wrap
from tff_xla._src.passes import effects
from tff_xla._src.passes.padding import Dim, Padded, symbols

_MAX_INDEX = np.iinfo(np.int32).max
_MAX_DEPTH = 4  # Each length that may be 0 doubles the code that follows.


def _packed(rows: jax.Array, keep: jax.Array, length: Size) -> jax.Array:
    """Returns `length` rows, which start with `rows[keep]`."""
    data = jnp.zeros((length, *rows.shape[1:]), rows.dtype)
    if length == 0:
        return data
    places = jnp.where(keep, jnp.cumsum(keep, dtype=np.int32) - 1, _MAX_INDEX)
    return data.at[places].set(rows, mode="drop")


def _kept(rows: jax.Array, keep: jax.Array, may_be_empty: bool) -> jax.Array | Padded:
    """Returns `rows[keep]`."""
    if rows.shape[0] == 0:
        return rows
    packed = _packed(rows, keep, symbols.padded_size(rows.shape[0]))
    return first(packed, jnp.sum(keep, dtype=np.int32), may_be_empty)


def first(
    rows: jax.Array, count: jax.Array, may_be_empty: bool = True
) -> jax.Array | Padded:
    """Returns `rows[:count]`. Later code pays for all rows, however few are kept."""
    if (bound := rows.shape[0]) == 0:
        return rows
    if bound > LONGEST or nested_trace.depth() >= _MAX_DEPTH:
        raise errors.NotCompilableError("its size depends on the data")
    dim = Dim(varying_dims.new_name(), bound, may_be_empty)
    return wrap(rows, [count, *rows.shape[1:]], [dim, *[None] * (rows.ndim - 1)])


def counted(start: Tensor, limit: Tensor, step: int) -> jax.Array | Padded:
    """Returns a range of integers whose ends are traced, but have intervals."""
    low, high = (start, limit) if step > 0 else (limit, start)
    (least, lows), (highs, greatest) = intervals.of(low), intervals.of(high)
    if (most := -((least - greatest) // abs(step))) > LONGEST:
        raise errors.NotCompilableError("the length depends on the data")
    low, high = (to_jax(x).reshape(()) for x in (low, high))
    effects.check(low <= high, f"A range cannot go backwards by {step}.")
    count = jnp.where(low < high, (high - low - 1) // abs(step) + 1, 0)
    rows = to_jax(start).reshape(()) + lax.iota(start.dtype, max(int(most), 0)) * step
    return first(rows, count, may_be_empty=lows >= highs)


def where(x: jax.Array, count: Size | None) -> jax.Array | Padded:
    """Returns the indices of the elements that are not zero; `count` may be known."""
    axes = [lax.broadcasted_iota(np.int64, x.shape, i).ravel() for i in range(x.ndim)]
    rows, keep = jnp.stack(axes, 1), x.astype(bool).ravel()
    if count is None:
        return _kept(rows, keep, may_be_empty=True)
    return _packed(rows, keep, count)


def unique(x: jax.Array) -> tuple[jax.Array | Padded, jax.Array]:
    """Returns a vector's values in the order of first appearance, and their ids."""
    positions = lax.iota(np.int32, x.shape[0])
    if x.shape[0] == 0:
        return x, positions
    values, order = lax.sort((x, positions), num_keys=1, is_stable=True)
    differs = values != values[jnp.maximum(positions - 1, 0)]
    run_starts = lax.cummax(jnp.where(differs, positions, 0))
    firsts = jnp.zeros_like(positions).at[order].set(order[run_starts])
    is_first = firsts == positions
    ids = jnp.cumsum(is_first, dtype=np.int32)[firsts] - 1
    shortest, _ = symbols.extremes(x.shape[0])
    return _kept(x, is_first, may_be_empty=shortest < 1), ids
