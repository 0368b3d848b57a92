"""TensorFlow's strided slices, which are Python's indexing in masks and vectors."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects, errors
from tff_xla._src.tensorflow.graph import graphs
from tff_xla._src.tensorflow.values import data_movement, tensors

_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
DEFAULTS = {f"{name}_mask": 0 for name in _MASKS}


@dataclasses.dataclass(frozen=True)
class Selection:
    """For each axis the lowest index, how many, and how far apart; then the result."""

    starts: list[Any]  # Sizes, or tracers where one element is picked.
    sizes: list[tensors.Size]
    steps: list[int]
    backwards: tuple[int, ...]
    shape: list[tensors.Size]

    def _is_traced(self) -> bool:
        return any(isinstance(start, jax.Array) for start in self.starts)

    def _extents(self) -> list[tensors.Size]:
        pairs = zip(self.sizes, self.steps, strict=True)
        return [jax.core.max_dim((n - 1) * step + 1, 0) for n, step in pairs]

    def _indices(self) -> list[jax.Array]:
        return [
            x if isinstance(x, jax.Array) else tensors.scalar(x) for x in self.starts
        ]

    def read(self, x: Any) -> Any:
        starts = self.starts
        if self._is_traced():
            x = lax.dynamic_slice(tensors.to_jax(x), self._indices(), self._extents())
            starts = [0] * x.ndim
        x = data_movement.window(x, starts, self.sizes, self.steps)
        if self.backwards:
            x = data_movement.move(lambda xp, x: xp.flip(x, self.backwards), x)
        if x.shape == tuple(self.shape):
            return x
        return data_movement.move(
            lambda _, x: x.reshape(self.shape), x, sizes=self.shape
        )

    def _block(self, xp: Any, value: Any) -> Any:
        """Undoes the last steps of `read`."""
        block = xp.broadcast_to(value, self.shape).reshape(self.sizes)
        return xp.flip(block, self.backwards) if self.backwards else block

    def spread(self, value: Any, shape: Sequence[tensors.Size]) -> jax.Array:
        """Returns zeros of `shape`, with `value` in the selection."""
        block = self._block(jnp, tensors.to_jax(value))
        zero = np.zeros((), block.dtype)
        if self._is_traced():
            block = lax.pad(block, zero, [(0, 0, step - 1) for step in self.steps])
            blank = jnp.zeros(shape, block.dtype)
            return lax.dynamic_update_slice(blank, block, self._indices())
        axes = zip(self.starts, self._extents(), self.steps, shape, strict=True)
        return lax.pad(block, zero, [(i, n - i - m, k - 1) for i, m, k, n in axes])

    def write(self, x: Any, value: Any) -> Any:
        """Returns `x` with `value` in the selection."""
        xp, (x, value) = tensors.namespace(x, value)
        if xp is np and not self._is_traced():
            stops = map(operator.add, self.starts, self._extents())
            x = x.copy()
            x[tuple(map(slice, self.starts, stops, self.steps))] = self._block(
                np, value
            )
            return x
        if max(self.steps, default=1) == 1:
            return lax.dynamic_update_slice(x, self._block(jnp, value), self._indices())
        chosen = self.spread(np.array(True), x.shape)
        return jnp.where(chosen, self.spread(value, x.shape), x)


def resolve(
    node: graphs.Node, shape: Sequence[tensors.Size], begin: Any, end: Any, strides: Any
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
    axes: list[tuple[Any, tensors.Size, int]] = []
    result: list[tensors.Size] = []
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


def _item(vector: Any, i: int) -> Any:
    """Returns an element as a size if it is known, or else as a tracer."""
    item = data_movement.element(vector, i)
    return tensors.size(item) if tensors.is_static(item) else tensors.to_jax(item)


def _index(index: Any, size: tensors.Size) -> Any:
    message = "A slice index is out of bounds."
    if not isinstance(index, jax.Array):
        start = index + size if tensors.decide(operator.lt, index, 0) else index
        if tensors.decide(operator.ge, start, 0) and tensors.decide(
            operator.lt, start, size
        ):
            return start
        if not tensors.is_symbolic(index, size):
            raise ValueError(message)
    if not isinstance(index, jax.Array):
        index = tensors.scalar(index)
    count = tensors.scalar(size)
    effects.check((index >= -count) & (index < count), message)
    return jnp.where(index < 0, index + count, index).astype(np.int32)


def _range(
    first: Any, last: Any, step: int, size: tensors.Size
) -> tuple[Any, Any, int]:
    if isinstance(first, jax.Array) or isinstance(last, jax.Array):
        raise errors.NotCompilableError("the size of a slice depends on the data")
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamp(index: Any, default: Any) -> Any:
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
