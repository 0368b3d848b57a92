"""Diagonals and bands of matrices."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_ALIGN = {"align": "RIGHT_LEFT"}


def _grid(*shape: Size) -> list[jax.Array]:
    return [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(2)]


def _band(k: jax.Array | None) -> tuple[int, int]:
    """Returns the lowest and the highest diagonal."""
    ends = (0,) if k is None else tensors.integers(k, "the diagonal")
    if ends[0] > ends[-1]:
        raise ValueError(f"The diagonals {ends} are in the wrong order.")
    return ends[0], ends[-1]


def _check_band(shape: Sequence[Size], low: int, high: int) -> None:
    if any(k != 0 and not -shape[0] < k < shape[1] for k in (low, high)):
        raise ValueError(f"A matrix of {shape} lacks the diagonals {low} to {high}.")


def _longest(shape: Sequence[Size], low: int, high: int) -> int:
    rows, columns = shape
    return jax.core.min_dim(rows + min(high, 0), columns - max(low, 0))


def _start(node: Node, shape: tuple[int, ...], k: jax.Array, longest: int) -> jax.Array:
    """Returns where the diagonals `k` start in their packed rows."""
    align = node["align"] if node.op.endswith("V3") else "LEFT_LEFT"
    above, below = (side == "LEFT" for side in align.split("_"))
    length = jnp.minimum(jnp.minimum(k, 0) + shape[0], -jnp.maximum(k, 0) + shape[1])
    return jnp.where((k >= 0) & above | (k <= 0) & below, 0, -length + longest)


def _with_band(
    node: Node, x: jax.Array, packed: jax.Array, low: int, high: int
) -> jax.Array:
    shape = x.shape[-2:]
    longest = _longest(shape, low, high)
    expected = (*x.shape[:-2], *([high - low + 1] if low < high else []), longest)
    if packed.shape != expected:
        raise ValueError(f"The diagonals have shape {packed.shape}, not {expected}.")
    if x.size == 0:
        return x
    i, j = _grid(*shape)
    k = j - i
    if low == high == 0 and longest == shape[0]:
        values = packed[..., None]
    else:
        place = jnp.minimum(i, j) + _start(node, shape, k, longest)
        packed = packed[..., None, :] if low == high else packed
        values = packed.at[..., high - k, place].get(mode="clip")
    return jnp.where(jnp.broadcast_to((low <= k) & (k <= high), x.shape), values, x)


@rule("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", defaults=_ALIGN)
def _set_diagonal(
    node: Node, x: jax.Array, packed: jax.Array, k: jax.Array | None = None
) -> jax.Array:
    _check_band(x.shape[-2:], *_band(k))
    return _with_band(node, x, packed, *_band(k))


@rule("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", defaults=_ALIGN)
def _from_diagonal(node: Node, packed: jax.Array, *options: Any) -> jax.Array:
    k, *sizes, fill = options or (None, np.array(-1), np.array(-1), 0)
    low, high = _band(k)
    rows, columns = map(tensors.size, sizes)
    least = packed.shape[-1] - min(high, 0), packed.shape[-1] + max(low, 0)
    if rows == -1 and columns == -1:
        rows = columns = jax.core.max_dim(*least)
    shape = least[0] if rows == -1 else rows, least[1] if columns == -1 else columns
    x = jnp.full((*packed.shape[: -1 - (low < high)], *shape), fill, packed.dtype)
    return _with_band(node, x, packed, low, high)


@rule("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", defaults=_ALIGN)
def _diagonal(
    node: Node, x: jax.Array, band: jax.Array | None = None, fill: jax.Array | int = 0
) -> jax.Array:
    (low, high), shape = _band(band), x.shape[-2:]
    _check_band(shape, low, high)
    longest = _longest(shape, low, high)
    row, place = _grid(high - low + 1, longest)
    k = high - row
    place -= _start(node, shape, k, longest)
    i, j = place - jnp.minimum(k, 0), place + jnp.maximum(k, 0)
    inside = (place >= 0) & (i < shape[0]) & (j < shape[1])
    packed = jnp.full((*x.shape[:-2], *k.shape), fill, x.dtype)
    if x.size != 0:
        values = x.at[..., i, j].get(mode="clip")
        packed = jnp.where(jnp.broadcast_to(inside, values.shape), values, packed)
    return packed.squeeze(-2) if low == high else packed


@rule("Diag")
def _diag(node: Node, x: jax.Array) -> jax.Array:
    return _from_diagonal(node, x.ravel()).reshape(x.shape * 2)


@rule("DiagPart")
def _diag_part(node: Node, x: jax.Array) -> jax.Array:
    shape = x.shape[: x.ndim // 2]
    if x.shape != shape * 2:
        raise ValueError(f"The two halves of the shape {x.shape} differ.")
    return _diagonal(node, x.reshape((math.prod(shape),) * 2)).reshape(shape)


@rule("MatrixBandPart")
def _band_part(
    node: Node, x: jax.Array, below: jax.Array, above: jax.Array
) -> jax.Array:
    for width, size in zip((below, above), x.shape[-2:], strict=True):
        known = tensors.origin(width)
        if not isinstance(known, np.ndarray) or known > 0:
            effects.check(width <= size, f"The band exceeds the matrix, in {node}.")
    i, j = _grid(*x.shape[-2:])
    inside = ((below < 0) | (i - j <= below)) & ((above < 0) | (j - i <= above))
    return jnp.where(jnp.broadcast_to(inside, x.shape), x, jnp.zeros_like(x))
