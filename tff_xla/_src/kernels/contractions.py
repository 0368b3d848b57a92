"""`dot_general` and `reduce_sum` as calls of the product kernel."""

import math

import jax
import numpy as np

from tff_xla._src.kernels import patterns, regions, views
from tff_xla._src.kernels.graph import Node, Value
from tff_xla._src.kernels.products import Product, Result, Sizes
from tff_xla._src.kernels.regions import Axis

_FEWEST_COLUMNS = 4  # With fewer, most lanes of a vector would be idle.


def unmasked(
    node: Node, left: tuple[int, ...], right: tuple[int, ...]
) -> tuple[Value, Value, patterns.Limits]:
    """Returns the factors, and where the summed axes end, by their places in `left`.

    The masks are looked through only if both factors have them: zero times NaN is NaN.
    """
    (a, a_limits), (b, b_limits) = map(patterns.masked, node.inputs)
    limits = {i: a_limits[axis] for i, axis in enumerate(left) if axis in a_limits}
    same = b_limits == {right[i]: size for i, size in limits.items()}
    if same and len(limits) == len(a_limits):
        return a, b, limits
    return node.inputs[0], node.inputs[1], {}


def dot_general(node: Node) -> Product | None:
    (left, right), (left_batch, right_batch) = node.params["dimension_numbers"]
    *factors, limits = unmasked(node, left, right)
    a, b = map(views.of, factors)
    shape, result, sizes = node.inputs[0].shape, Result(node), Sizes()
    # The strides of each axis of the result, in the two factors.
    pairs = zip(left_batch, right_batch, strict=True)
    strides = [(a.strides[i], b.strides[j]) for i, j in pairs]
    strides += [(s, 0) for i, s in enumerate(a.strides) if i not in (*left, *left_batch)]
    strides += [
        (0, s) for i, s in enumerate(b.strides) if i not in (*right, *right_batch)
    ]
    # Both factors can vary along a vector only if one of them is contiguous.
    fit = [
        axis
        for axis, pair in enumerate(strides)
        if result.shape[axis] >= _FEWEST_COLUMNS and (0 in pair or 1 in pair)
    ]
    if not fit:
        return None
    minor = result.minor()
    if minor is None or minor not in fit:
        minor = max(fit, key=lambda axis: result.shape[axis])
        result.make_minor(minor)
    axes = [
        Axis(size, *pair, out, sizes.number(result.limits.get(axis)))
        for axis, (size, pair, out) in enumerate(
            zip(result.shape, strides, result.strides(), strict=True)
        )
    ]
    for place, (i, j) in enumerate(zip(left, right, strict=True)):
        limit = sizes.number(limits.get(place))
        axes.append(Axis(shape[i], a.strides[i], b.strides[j], 0, limit))
    if not axes[minor].b or axes[minor].a not in (0, 1):
        a, b, axes = b, a, [axis._replace(a=axis.b, b=axis.a) for axis in axes]
    column = axes.pop(minor)
    region = regions.region(a.offset, b.offset, 0, column, axes)
    if column.b != 1 and math.prod(axis.size for axis in region.rows) == 1:
        return None  # XLA multiplies by a vector without transposing the matrix.
    return Product(a.base, b.base, [region], sizes, result)


def reduce_sum(node: Node) -> Product | None:
    """A sum is a product with ones, and a sum of products needs no more."""
    summed, result, sizes = node.params["axes"], Result(node), Sizes()
    value, limits = patterns.masked(node.inputs[0])
    if not limits.keys() <= set(summed):
        value, limits = node.inputs[0], {}
    if (minor := result.minor()) is None:
        return None
    kept = [axis for axis in range(len(value.shape)) if axis not in summed]
    b = views.of(value)
    if b.strides[kept[minor]] != 1 or result.shape[minor] < _FEWEST_COLUMNS:
        return None
    one = np.ones(1, np.float32)
    a = views.View(Value(jax.typeof(one), array=one), 0, (0,) * len(value.shape))
    if (product := value.made_by("mul")) and len(value.users) == 1:
        left, right = map(views.of, product.inputs)
        whole = all(x.shape == value.shape for x in product.inputs)
        if whole and left.strides[kept[minor]] == right.strides[kept[minor]] == 1:
            a, b = left, right
    out = dict(zip(kept, result.strides(), strict=True))
    limits = limits | {kept[axis]: size for axis, size in result.limits.items()}
    axes = [
        Axis(size, a.strides[i], b.strides[i], out.get(i, 0), sizes.number(limits.get(i)))
        for i, size in enumerate(value.shape)
    ]
    column = axes.pop(kept[minor])
    region = regions.region(a.offset, b.offset, 0, column, axes)
    return Product(a.base, b.base, [region], sizes, result)
