"""Sums and maxima. XLA's own loops for them use one lane of a vector."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from tff_xla._src.passes import patterns, thresholds
from tff_xla._src.passes.graph import Node, Value
from tff_xla._src.passes.kernels import library, regions, views
from tff_xla._src.passes.kernels.products import Product, Result, Sizes
from tff_xla._src.passes.kernels.regions import Axis

_SHORTEST_ROW = 8
_MANY_FLAGS = 2**12


def _trailing(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    """Returns the first of the last axes, which are all reduced or of size 1."""
    return 1 + max(
        (a for a, n in enumerate(shape) if n > 1 and a not in axes), default=-1
    )


def in_two_steps(node: Node) -> Callable[[jax.Array], jax.Array] | None:
    """A sum over early axes and the last, as in a group norm, takes the last apart."""
    aval, axes = node.inputs[0].aval, node.params["axes"]
    if not thresholds.is_large(node.eqn):
        return None
    first = _trailing(aval.shape, axes)
    earlier = tuple(axis for axis in axes if axis < first)
    if math.prod(aval.shape[axis] for axis in earlier) == 1:
        return None
    if math.prod(aval.shape[first:]) == 1:
        return None
    later = tuple(axis - len(earlier) for axis in axes if axis >= first)
    return lambda x: lax.reduce_sum(lax.reduce_sum(x, earlier), later)


def as_maximum(node: Node) -> Callable[[jax.Array], jax.Array] | None:
    """`any` and `all` of a whole tensor, as in TFF's check that an update is finite."""
    aval, axes = node.inputs[0].aval, node.params["axes"]
    if aval.dtype != np.bool_ or len(axes) < aval.ndim or aval.size < _MANY_FLAGS:
        return None
    if node.name == "reduce_or":
        return lambda x: lax.reduce_max(x.astype(np.float32), axes) > 0
    return lambda x: ~(lax.reduce_max((~x).astype(np.float32), axes) > 0)


def install(node: Node) -> None:
    """Replaces a `reduce_sum` or a `reduce_max`, if there is a kernel for it."""
    shape, axes = node.inputs[0].shape, node.params["axes"]
    size = math.prod(shape[_trailing(shape, axes) :])
    if size >= _SHORTEST_ROW and size == math.prod(shape[axis] for axis in axes):
        summed = node.name == "reduce_sum"
        operands = _factors(node.inputs[0]) if summed else node.inputs
        run = functools.partial(_rows, summed, node.output.shape)
        node.replace("tff_xla_reduce_rows", run, operands)
    elif size == 1 and node.name == "reduce_sum" and (product := _columns(node)):
        product.install()


def _factors(value: Value) -> list[Value]:
    """Returns the arrays whose product it is, if nothing else needs that product."""
    node = value.made_by("mul", "square", "integer_pow")
    if not node or len(value.users) > 1 or node.params.get("y", 2) != 2:
        return [value]
    stored = all(
        x.shape == value.shape
        and x.aval.dtype == np.float32
        and not x.made_by("broadcast_in_dim")
        for x in node.inputs
    )
    return [node.inputs[0], node.inputs[-1]] if stored else [value]


def _rows(summed: bool, shape: Any, *operands: jax.Array) -> list[jax.Array]:
    return [library.call("reduce_rows", operands, shape, [summed, len(operands) == 2])]


def _columns(node: Node) -> Product | None:
    """A sum over earlier axes is a product with ones, unless it is one of products."""
    summed, result, sizes = node.params["axes"], Result(node), Sizes()
    value, limits = patterns.masked(node.inputs[0])
    if not limits.keys() <= set(summed):
        value, limits = node.inputs[0], {}
    if (minor := result.minor()) is None or math.prod(
        node.output.shape
    ) == value.aval.size:
        return None
    kept = [axis for axis in range(len(value.shape)) if axis not in summed]
    factors = list(map(views.of, _factors(value)))
    if any(view.strides[kept[minor]] != 1 for view in factors):
        return None
    one = np.ones(1, np.float32)
    ones = views.View(Value(jax.typeof(one), array=one), 0, (0,) * len(value.shape))
    a, b = [ones, *factors][-2:]
    out = dict(zip(kept, result.strides(), strict=True))
    limits = limits | {kept[axis]: size for axis, size in result.limits.items()}
    axes = [
        Axis(
            size, a.strides[i], b.strides[i], out.get(i, 0), sizes.number(limits.get(i))
        )
        for i, size in enumerate(value.shape)
    ]
    column = axes.pop(kept[minor])
    region = regions.region(a.offset, b.offset, 0, column, axes)
    if region.column.size < regions.FEWEST_COLUMNS:
        return None
    return Product(a.base, b.base, [region], sizes, result)
