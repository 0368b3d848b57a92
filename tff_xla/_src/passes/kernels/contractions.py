"""`dot_general` as a call of the product kernel."""

import math

from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Value
from tff_xla._src.passes.kernels import regions, views
from tff_xla._src.passes.kernels.products import Product, Result, Sizes
from tff_xla._src.passes.kernels.regions import Axis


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
    strides += [
        (s, 0) for i, s in enumerate(a.strides) if i not in (*left, *left_batch)
    ]
    strides += [
        (0, s) for i, s in enumerate(b.strides) if i not in (*right, *right_batch)
    ]
    # Both factors can vary along a vector only if one of them is contiguous.
    fit = [
        axis
        for axis, pair in enumerate(strides)
        if result.shape[axis] >= regions.FEWEST_COLUMNS and (0 in pair or 1 in pair)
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
