"""A list of arrays that lie end to end, as a column holds them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tff_xla._src import padding
from tff_xla._src.sequences import columns


class Joined(Sequence[np.ndarray]):
    """Takes over `buffer`. The arrays differ at most in `sizes`, their first axis."""

    def __init__(
        self,
        buffer: bytearray,
        sizes: np.ndarray,
        dtype: np.dtype,
        rank: int,
        inner: tuple[int, ...],
    ) -> None:
        self.sizes, self._rank, self._ends = sizes, rank, np.cumsum(sizes)
        # The last array is read with as many rows as the longest, rounded up.
        used, rows = len(buffer), int(self._ends[-1]) + columns.bucket(int(sizes.max()))
        size = rows * math.prod(inner) * dtype.itemsize
        buffer += bytes(size - used + columns.ALIGNMENT)
        raw = np.frombuffer(buffer, np.uint8)
        start = -raw.ctypes.data % columns.ALIGNMENT
        memoryview(buffer)[start : start + used] = memoryview(buffer)[:used]
        self._rows = raw[start : start + size].view(dtype).reshape(rows, *inner)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: Any) -> Any:
        end = self._ends[index]
        rows = self._rows[end - self.sizes[index] : end]
        return rows if self._rank else rows.reshape(())

    def measure(self) -> list[Any]:
        """As `columns.measure` of the arrays' shapes."""
        first = self.sizes if np.ptp(self.sizes) else int(self.sizes[0])
        return [first, *self._rows.shape[1:]] if self._rank else []

    def column(self, axes: columns.Axes) -> columns.Column:
        """Returns the arrays as a column, without copying them."""
        fixed = (None,) * len(axes)
        if axes and isinstance(dim := axes[0], padding.Dim):
            offsets = (self._ends - self.sizes).astype(np.int32)
            sizes, dims = (self.sizes, *fixed[1:]), (dim, *fixed[1:])
            return columns.Column(self._rows, offsets, sizes, dims)
        rows = self._rows[: self._ends[-1]].reshape(len(self), *self[0].shape)
        return columns.Column(rows, None, fixed, fixed)
