"""Many arrays of one dtype and rank in one buffer, from which the device reads each.

Arrays that differ in their first axis lie end to end. Padding may hold anything,
so an array is read with whatever follows it, and packing is one concatenation.
"""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, ArrayLike, DType
from tff_xla._src.passes.padding import Dim, Padded

# XLA's CPU devices share a buffer with NumPy, and each other, only if it is aligned.
ALIGNMENT = 64

Axes = tuple[int | Dim, ...]  # For each axis: its one size, or how it varies.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Column:
    """The packed arrays. `offsets` and `sizes` have one entry for each array."""

    rows: Any
    offsets: Any  # `None` if the first axis is fixed.
    sizes: tuple[Any, ...]  # `None` for each fixed axis.
    dims: tuple[Dim | None, ...] = dataclasses.field(metadata={"static": True})

    def read(self, index: ArrayLike) -> Any:
        """Returns one array, `Padded` if the sizes vary."""
        if self.dims and self.dims[0]:
            start, count = row(self.offsets, index), self.dims[0].bound
            data = lax.dynamic_slice_in_dim(
                self.rows, start, count, allow_negative_indices=False
            )
        else:
            data = row(self.rows, index)
        if not any(self.dims):
            return data
        # A cohort may have smaller bounds than its population is stored at.
        bounds = [
            d.bound if d else n for d, n in zip(self.dims, data.shape, strict=True)
        ]
        data = lax.slice(data, [0] * data.ndim, bounds)
        sizes = jax.tree.map(lambda sizes: row(sizes, index), self.sizes)
        return Padded(data, sizes, self.dims)


def row(array: Array, index: ArrayLike) -> jax.Array:
    """Returns `array[index]`, without the arithmetic for negative indices."""
    index = np.int32(index) if isinstance(index, int) else index
    return lax.dynamic_index_in_dim(
        array, index, keepdims=False, allow_negative_indices=False
    )


def aligned_empty(shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Returns an array that a CPU device can use in place."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def power_of_two(size: int) -> int:
    """Rounds up."""
    return 1 << max(size - 1, 0).bit_length()


def bucket(size: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16, ..., so that programs are reused."""
    power = power_of_two(size)
    return power * 3 // 4 if power >= 4 and size <= power * 3 // 4 else power


def measure(shapes: Sequence[tuple[int, ...]]) -> list[int | np.ndarray]:
    """Returns for each axis its one size, or the size in each of `shapes`."""
    distinct = set(shapes)
    if len({len(shape) for shape in distinct}) > 1:
        raise errors.NotCompilableError("the rank of a tensor varies")
    return [
        sizes[0]
        if len(set(sizes)) == 1
        else np.fromiter(map(operator.itemgetter(axis), shapes), np.int32, len(shapes))
        for axis, sizes in enumerate(zip(*distinct, strict=True))
    ]


class Dims:
    """Gives axes the same `Dim` if their sizes agree throughout."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._known: dict[bytes, Dim] = {}

    def axes(self, measured: Sequence[Any], inner: np.ndarray | None = None) -> Axes:
        """Names the axes that vary. `inner` marks arrays that end no sequence."""
        return tuple(m if isinstance(m, int) else self._dim(m, inner) for m in measured)

    def _dim(self, sizes: np.ndarray, inner: np.ndarray | None) -> Dim:
        key = sizes.tobytes()
        if key not in self._known:
            largest = int(sizes.max())
            # A batch size is the same in every call, so it needs no rounding.
            full = inner is not None and inner.any() and sizes[inner].min() == largest
            self._known[key] = Dim(
                f"{self._prefix}/{len(self._known)}",
                largest if full else bucket(largest),
                may_be_empty=not sizes.all(),
            )
        return self._known[key]


def rows_needed(measured: Sequence[Any], axes: Axes, count: int) -> int:
    """Returns how many rows `count` arrays take, with room to read the last."""
    if axes and isinstance(axes[0], Dim):
        return int(measured[0].sum()) + axes[0].bound
    return count


def _row_shape(axes: Axes) -> list[int]:
    shape = [axis.bound if isinstance(axis, Dim) else axis for axis in axes]
    return shape[1:] if axes and isinstance(axes[0], Dim) else shape


def row_bytes(axes: Axes, dtype: DType) -> int:
    """Returns the size of one row of a column."""
    return math.prod(_row_shape(axes)) * np.dtype(dtype).itemsize


def allocate(
    axes: Axes, dtype: DType, count: int, rows: int, copies: int = 1
) -> Column:
    """Returns `copies` empty columns, end to end, each of `count` arrays in `rows`."""
    dims = tuple(axis if isinstance(axis, Dim) else None for axis in axes)
    ragged = bool(dims and dims[0])
    return Column(
        aligned_empty([copies * rows, *_row_shape(axes)], dtype),
        np.zeros(copies * count, np.int32) if ragged else None,
        tuple(dim and np.ones(copies * count, np.int32) for dim in dims),
        dims,
    )


def fill(column: Column, arrays: Sequence[np.ndarray], measured: Sequence[Any]) -> None:
    """Copies `arrays` to the start of an empty column."""
    if not (count := len(arrays)):
        return
    for sizes, values in zip(column.sizes, measured, strict=True):
        if sizes is not None:
            sizes[:count] = values
    if column.offsets is not None:
        np.cumsum(measured[0][:-1], out=column.offsets[1:count])
    # Only rows that can be read are cleared: the rest need never be touched.
    end = count if column.offsets is None else int(measured[0].sum())
    slack = column.dims[0].bound if column.dims and column.dims[0] else 0
    column.rows[0 if any(column.dims[1:]) else end : end + slack] = 0
    if any(column.dims[1:]):
        for i, array in enumerate(arrays):
            place = i if column.offsets is None else slice(column.offsets[i], None)
            column.rows[place][tuple(map(slice, array.shape))] = array
    elif column.offsets is not None:
        np.concatenate(arrays, out=column.rows[:end])
    elif column.dims and not isinstance(arrays, np.ndarray):
        shape = (count * column.rows.shape[1], *column.rows.shape[2:])
        np.concatenate(arrays, out=column.rows[:count].reshape(shape))
    else:
        column.rows[:count] = arrays
