"""Ops that move elements about."""

from collections.abc import Sequence

import jax

from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule


@rule("view.default", "_unsafe_view")
def _view(x: jax.Array, _: object, *, result: jax.ShapeDtypeStruct) -> jax.Array:
    return x.reshape(result.shape)


@layout_rule("permute")
def _permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = [dim % x.ndim for dim in dims]
    order = [axes.index(axis) for axis in layouts.order_of(x)]
    return layouts.tensor(layouts.array_of(x), order)
