"""Pads the last axes. The widths go from the last axis back; a negative one cuts."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.operands import Scalar, along, cast
from tff_xla._src.frontends.torch.ops.registry import layout_rule


def _pairs(widths: Sequence[Size], ndim: int) -> dict[int, tuple[Any, Any]]:
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return {ndim - 1 - i: pair for i, pair in enumerate(pairs)}


@layout_rule("constant_pad_nd")
def _constant(x: Tensor, widths: Sequence[Size], value: Scalar) -> Tensor:
    pairs, order = _pairs(widths, x.ndim), layouts.order_of(x)
    pads = [(*pairs.get(axis, (0, 0)), 0) for axis in order]
    padded = lax.pad(layouts.array_of(x), cast(value, x.dtype), pads)
    return layouts.tensor(padded, order)


def _extended(mode: str, x: Tensor, widths: Sequence[Size]) -> Tensor:
    def extend(pair: tuple[Any, Any], y: jax.Array, axis: int) -> jax.Array:
        grown, cut = [(0, 0)] * y.ndim, [(0, 0, 0)] * y.ndim
        grown[axis] = before, after = max(int(pair[0]), 0), max(int(pair[1]), 0)
        cut[axis] = pair[0] - before, pair[1] - after, 0
        y = jnp.pad(y, grown, mode)
        return lax.pad(y, y.dtype.type(0), cut) if min(pair) < 0 else y

    for dim, pair in _pairs(widths, x.ndim).items():
        x = along(x, dim, functools.partial(extend, pair))
    return x


for _name, _mode in {"reflection": "reflect", "replication": "edge"}.items():
    layout_rule(*(f"{_name}_pad{rank}d" for rank in (1, 2, 3)))(
        functools.partial(_extended, _mode)
    )
