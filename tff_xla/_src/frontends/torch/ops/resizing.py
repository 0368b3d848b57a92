"""`interpolate`, one axis at a time. A new row is a weighted sum of a few old ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import (
    Result,
    along,
    is_float,
    working_dtype,
)
from tff_xla._src.frontends.torch.ops.registry import layout_rule

Taps = tuple[np.ndarray, np.ndarray]  # Old rows and their weights: [new rows, taps].


@dataclasses.dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    factor: float | None  # The user's `scale_factor`, which `new` has rounded down.
    align_corners: bool
    real: type[np.floating]  # Rounding decides which row is the nearest.

    @property
    def step(self) -> np.floating:
        if self.align_corners:
            return self.real((self.old - 1) / (self.new - 1) if self.new > 1 else 0)
        return self.real(1 / self.factor if self.factor else self.old / self.new)

    def places(self, shift: float) -> np.ndarray:
        return self.step * (np.arange(self.new, dtype=self.real)[:, None] + shift)

    def centres(self) -> np.ndarray:
        return self.places(0) if self.align_corners else self.places(0.5) - 0.5


def _nearest(shift: float, axis: _Axis) -> Taps:
    return np.floor(axis.places(shift)), np.ones((axis.new, 1))


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _keys(a: float, distance: np.ndarray) -> np.ndarray:
    """The kernel of Keys (1981), "Cubic convolution interpolation"."""
    inner = np.polyval([a + 2, -a - 3, 0, 1], distance)
    outer = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.where(distance <= 1, inner, outer * (distance < 2))


def _linear(axis: _Axis) -> Taps:
    if axis.old == axis.new:
        return np.arange(axis.new)[:, None], np.ones((axis.new, 1))
    centres = np.maximum(axis.centres(), 0)
    rows = np.floor(centres) + np.arange(2)
    return rows, _triangle(np.abs(rows - centres))


def _cubic(axis: _Axis) -> Taps:
    rows = np.floor(axis.centres()) + np.arange(-1, 3)
    return rows, _keys(-0.75, np.abs(rows - axis.centres()))


def _antialiased(kernel: Callable[..., np.ndarray], radius: int, axis: _Axis) -> Taps:
    if axis.old == axis.new:
        return _linear(axis)
    width, centres = max(float(axis.step), 1), axis.places(0.5)
    first = np.floor(centres - radius * width + 0.5)
    rows = first + np.arange(np.ceil(2 * radius * width) + 1)
    weights = kernel(np.abs(rows + 0.5 - centres) / width)
    weights *= (rows >= 0) & (rows < axis.old)
    return rows, weights / weights.sum(1, keepdims=True)


def _resampled(taps: Taps, x: jax.Array, axis: int) -> jax.Array:
    size, weights = x.shape[axis], taps[1]
    rows = np.clip(taps[0], 0, int(size) - 1).astype(np.int32)
    if rows.shape[1] == 1:
        times = len(rows) // int(size)
        if np.array_equal(rows[:, 0], np.arange(int(size)).repeat(times)):
            return jnp.repeat(x, times, axis)  # Its gradient needs no scatter.
        return jnp.take(x, rows[:, 0], axis, mode="clip")
    if not is_float(x):
        raise NotImplementedError(f"Only floats can be interpolated, not {x.dtype}.")
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    taken = jnp.take(x, rows, axis, mode="clip")
    return (taken * weights.astype(working_dtype(x.dtype))).sum(axis + 1)


def _resize(
    taps: Callable[[_Axis], Taps], x: Tensor, _: object, *options: Any, result: Result
) -> Tensor:
    """The options are `align_corners` if the op has it, and then the factors."""
    align_corners = options[0] is True
    factors = options[isinstance(options[0], bool) :]
    if len(factors) == 1 and not isinstance(factors[0], float):  # One list, or `None`.
        factors = factors[0] or (None,) * (x.ndim - 2)
    real = np.float64 if x.dtype == np.float64 else np.float32
    for dim, factor in enumerate(factors, 2):
        old, new = int(x.shape[dim]), int(result.shape[dim])
        axis = _Axis(old, new, factor, align_corners, real)
        x = along(x, dim, functools.partial(_resampled, taps(axis)))
    return x


_TAPS: dict[str, Callable[[_Axis], Taps]] = {
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d": functools.partial(
        _nearest, 0
    ),
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": (
        functools.partial(_nearest, 0.5)
    ),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": functools.partial(_antialiased, _triangle, 1),
    "_upsample_bicubic2d_aa": functools.partial(
        _antialiased, functools.partial(_keys, -0.5), 2
    ),
}
for _names, _taps in _TAPS.items():
    layout_rule(*_names.split())(functools.partial(_resize, _taps))
