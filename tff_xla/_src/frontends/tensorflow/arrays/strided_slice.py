"""TensorFlow's strided slices, which are Python's indexing in masks and vectors."""

import dataclasses
import operator
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.graph import Node
from tff_xla._src.frontends.tensorflow.values import (
    Tensor,
    data_movement,
    tensors,
    to_jax,
)
from tff_xla._src.frontends.tensorflow.values.data_movement import move
from tff_xla._src.frontends.tensorflow.values.tensors import decide
from tff_xla._src.passes import effects

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
DEFAULTS = {f"{name}_mask": 0 for name in _MASKS}


@dataclasses.dataclass(frozen=True)
class Selection:
    """The elements that a slice selects, with one entry for each axis of the input."""

    starts: list[Any]  # The lowest index: a size, or a tracer.
    sizes: list[Size]
    steps: list[int]
    backwards: tuple[int, ...]  # The axes to reverse.
    shape: list[Size]  # Of the result, which may drop and add axes.

    def _is_traced(self) -> bool:
        return any(isinstance(start, jax.Array) for start in self.starts)

    def _extents(self) -> list[Size]:
        pairs = zip(self.sizes, self.steps, strict=True)
        return [jax.core.max_dim((n - 1) * step + 1, 0) for n, step in pairs]

    def _indices(self) -> list[jax.Array]:
        return [
            x if isinstance(x, jax.Array) else tensors.scalar(x) for x in self.starts
        ]

    def read(self, x: Tensor) -> Tensor:
        starts = self.starts
        if self._is_traced():
            x = lax.dynamic_slice(to_jax(x), self._indices(), self._extents())
            starts = [0] * x.ndim
        x = data_movement.window(x, starts, self.sizes, self.steps)
        if self.backwards:
            x = move(lambda xp, x: xp.flip(x, self.backwards), x)
        return data_movement.reshape(x, self.shape)

    def _block(self, xp: ModuleType, value: Array) -> Array:
        """Undoes the last steps of `read`."""
        block = xp.broadcast_to(value, self.shape).reshape(self.sizes)
        return xp.flip(block, self.backwards) if self.backwards else block

    def spread(self, value: Tensor, shape: Sequence[Size]) -> jax.Array:
        """Returns zeros of `shape`, with `value` in the selection."""
        block = self._block(jnp, to_jax(value))
        zero = np.zeros((), block.dtype)
        if self._is_traced():
            block = lax.pad(block, zero, [(0, 0, step - 1) for step in self.steps])
            blank = jnp.zeros(shape, block.dtype)
            return lax.dynamic_update_slice(blank, block, self._indices())
        axes = zip(self.starts, self._extents(), self.steps, shape, strict=True)
        return lax.pad(block, zero, [(i, n - i - m, k - 1) for i, m, k, n in axes])

    def write(self, x: Tensor, value: Tensor) -> Tensor:
        """Returns `x` with `value` in the selection."""
        xp, (x, value) = tensors.namespace(x, value)
        if xp is np and not self._is_traced():
            stops = map(operator.add, self.starts, self._extents())
            x, where = x.copy(), tuple(map(slice, self.starts, stops, self.steps))
            x[where] = self._block(np, value)
            return x
        if max(self.steps, default=1) == 1:
            return lax.dynamic_update_slice(x, self._block(jnp, value), self._indices())
        chosen = self.spread(np.array(True), x.shape)
        return jnp.where(chosen, self.spread(value, x.shape), x)


def resolve(
    node: Node, shape: Sequence[Size], begin: Tensor, end: Tensor, strides: Tensor
) -> Selection:
    """Works out what the node selects from a tensor of `shape`."""
    steps = tensors.integers(strides, "the stride")
    flags = [
        {m for m in _MASKS if node[f"{m}_mask"] >> i & 1} for i in range(len(steps))
    ]
    consumed = sum(not flag & {"ellipsis", "new_axis"} for flag in flags)
    if consumed > len(shape) or 0 in steps:
        raise ValueError(f"Cannot take this slice of a tensor of shape {list(shape)}.")
    if not any("ellipsis" in flag for flag in flags):
        flags.append({"ellipsis"})
    axes: list[tuple[Any, Size, int]] = []
    result: list[Size] = []
    for i, flag in enumerate(flags):
        if "ellipsis" in flag:
            whole = shape[len(axes) : len(axes) + len(shape) - consumed]
            axes += [(0, size, 1) for size in whole]
            result += whole
        elif "new_axis" in flag:
            result.append(1)
        elif "shrink_axis" in flag:
            axes.append((_index(_item(begin, i), shape[len(axes)]), 1, 1))
        else:
            first = None if "begin" in flag else _item(begin, i)
            last = None if "end" in flag else _item(end, i)
            axes.append(_range(first, last, steps[i], shape[len(axes)]))
            result.append(axes[-1][1])
    return Selection(
        [start for start, _, _ in axes],
        [size for _, size, _ in axes],
        [abs(step) for _, _, step in axes],
        tuple(axis for axis, (_, _, step) in enumerate(axes) if step < 0),
        result,
    )


def _item(vector: Tensor, i: int) -> Size | jax.Array:
    """Returns an element as a size if it is known, or else as a tracer."""
    item = data_movement.element(vector, i)
    return tensors.size(item) if tensors.is_static(item) else to_jax(item)


def _index(index: Size | jax.Array, size: Size) -> Size | jax.Array:
    message = "A slice index is out of bounds."
    if not isinstance(index, jax.Array):
        start = index + size if decide(operator.lt, index, 0) else index
        if decide(operator.ge, start, 0) and decide(operator.lt, start, size):
            return start
        if not tensors.is_symbolic(index, size):
            raise ValueError(message)
        index = tensors.scalar(index)
    count = tensors.scalar(size)
    effects.check((index >= -count) & (index < count), message)
    return jnp.where(index < 0, index + count, index).astype(np.int32)


def _range(
    first: Size | jax.Array | None, last: Size | jax.Array | None, step: int, size: Size
) -> tuple[Size, Size, int]:
    if isinstance(first, jax.Array) or isinstance(last, jax.Array):
        raise errors.NotCompilableError("the size of a slice depends on the data")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Size | None, default: Size) -> Size:
        if index is None:
            return default
        index = index + size if index < 0 else index
        return jax.core.min_dim(jax.core.max_dim(index, low), high)

    if step > 0:
        first, last = clamp(first, low), clamp(last, high)
    else:
        first, last = clamp(first, high), clamp(last, low)
    span = (last - first) * (1 if step > 0 else -1)
    count = jax.core.max_dim((span + abs(step) - 1) // abs(step), 0)
    if count == 0:
        return 0, 0, 1
    return (first if step > 0 else first + (count - 1) * step), count, step
