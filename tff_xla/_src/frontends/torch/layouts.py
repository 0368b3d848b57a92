"""Arrays whose axes are stored in another order than PyTorch's.

Convolutions are fast with the channels last, and PyTorch has them second. So a
transposition is put off until a rule needs it, and most never happen.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import DType, Shape

Order = tuple[int, ...]  # PyTorch's axes, in the order in which they are stored.


@dataclasses.dataclass(frozen=True)
class Permuted:
    """A tensor whose axis `order[i]` is axis `i` of `array`."""

    array: jax.Array
    order: Order

    @property
    def shape(self) -> Shape:
        """The tensor's shape in PyTorch."""
        return tuple(self.array.shape[i] for i in inverse(self.order))

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


Tensor = jax.Array | Permuted


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def channels_last(ndim: int) -> Order:
    return 0, *range(2, ndim), 1


def kernel_order(ndim: int) -> Order:
    """Returns the order of Flax's kernels: the window, the inputs, the outputs."""
    return *range(2, ndim), 1, 0


def order_of(x: Tensor) -> Order:
    return x.order if isinstance(x, Permuted) else tuple(range(x.ndim))


def array_of(x: Tensor) -> jax.Array:
    """Returns the array as it is stored."""
    return x.array if isinstance(x, Permuted) else x


def tensor(array: jax.Array, order: Sequence[int]) -> Tensor:
    """Returns the tensor that is stored as `array`."""
    return array if list(order) == sorted(order) else Permuted(array, tuple(order))


def stored(x: Tensor, order: Sequence[int]) -> jax.Array:
    """Returns the array with its axes in `order`. Leading axes are added as needed."""
    added = len(order) - x.ndim
    now = [*range(added), *(added + axis for axis in order_of(x))]
    array = jnp.expand_dims(array_of(x), range(added)) if added else array_of(x)
    axes = [now.index(axis) for axis in order]
    return array if axes == sorted(axes) else jnp.transpose(array, axes)


def cast(x: Any, dtype: DType) -> Tensor:
    """Converts a tensor or a number, and keeps the layout."""
    if isinstance(x, Permuted):
        return Permuted(jnp.asarray(x.array, dtype), x.order)
    return jnp.asarray(x, dtype)


def plain(tree: Any) -> Any:
    """Puts the axes of all tensors in nested lists and dicts into PyTorch's order."""
    return jax.tree.map(
        lambda x: stored(x, range(x.ndim)) if isinstance(x, Permuted) else x, tree
    )
