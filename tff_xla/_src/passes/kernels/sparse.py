"""Convolutions with a factor that is mostly zeros, which `csrc/sparse.h` skips.

After max-pooling, one cotangent in each window is not zero, and a ReLU leaves about
half. The kernels find the zeros at run time and are right for any numbers, so what is
guessed here decides only the speed.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import lax

from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Value
from tff_xla._src.passes.kernels import contractions, convolutions, library, views
from tff_xla._src.passes.kernels.products import Product, Result, Sizes
from tff_xla._src.passes.kernels.regions import Axis, Region

NAME = "tff_xla_sparse_product"
_MOST_COST = 0.8  # Of the dense kernel's.
_AFTER_RELU = 0.55
_DEEPEST = 12  # Equations between a factor and the cause of its zeros.
_LARGEST_FRAME = 2**22  # As `kLargestFrame`.
_LANES = {"avx512": 16, "avx2": 8}
_KEEP_ZEROS = (
    "convert_element_type",
    "div",
    "neg",
    "reshape",
    "squeeze",
    "tff_xla_rounded",
    "transpose",
)


def density(value: Value, depth: int = _DEEPEST) -> float:
    """Guesses the share of the elements that are not zero."""
    if patterns.is_zero(value) or not value.aval.size:
        return 0
    if not (node := value.node) or node.run or not depth:
        return 1
    inner = functools.partial(density, depth=depth - 1)
    if node.name == "select_and_scatter_add":
        return min(1, node.inputs[0].aval.size / value.aval.size)
    if node.name == "max" and any(map(patterns.is_zero, node.inputs)):
        # A residual block adds an earlier ReLU's result, so fewer sums are negative.
        sums = filter(None, (x.made_by("add") for x in node.inputs))
        residual = any(x.made_by("max") for each in sums for x in each.inputs)
        return 1 if residual else _AFTER_RELU
    if node.name == "select_n":
        test, cases = node.inputs[0].made_by("gt"), list(map(inner, node.inputs[1:]))
        gated = test and patterns.is_zero(test.inputs[1]) and 0 in cases
        return min(_AFTER_RELU if gated else 1, max(cases))
    if node.name == "eq":
        return min(map(_share_of_maxima, node.inputs))
    if node.name == "add_any":
        return min(1, sum(map(inner, node.inputs)))
    if node.name == "mul":
        return min(map(inner, node.inputs))
    return inner(node.inputs[0]) if node.name in _KEEP_ZEROS else 1


def _share_of_maxima(value: Value) -> float:
    """A pool may be written as `x.reshape(...).max(...)`, whose gradient compares."""
    while node := value.made_by("broadcast_in_dim", "reshape"):
        value = node.inputs[0]
    node = value.made_by("reduce_max")
    return (
        value.aval.size / node.inputs[0].aval.size
        if node and node.inputs[0].aval.size
        else 1
    )


class _Slide(NamedTuple):
    """As `Slide` in `csrc/pools.h`."""

    size: int
    steps: int
    window: int
    stride: int
    border: int

    def taps(self) -> int:
        """Counts those that lie on the image, in all steps."""
        starts = np.arange(self.steps) * self.stride - self.border
        ends = np.clip(starts + self.window, 0, self.size)
        return int(np.sum(ends - np.clip(starts, 0, self.size)))


class _Convolution(NamedTuple):
    """As `Convolution` in `csrc/sparse.h`, after the flag that says which gradient."""

    of_weights: bool
    images: int
    channels: int
    filters: int
    down: _Slide
    across: _Slide
    start: int
    strides: tuple[int, ...]

    def cost(self, density: float) -> float:
        """Estimates its time, over that of the dense kernel.

        Both count products of vectors. The numbers are fitted to timings on AVX2.
        """
        lanes = _LANES.get(library.status().instruction_set or "", 4)
        down, across, blocks = self.down, self.across, math.ceil(self.channels / 32)
        run = across.window * math.ceil(self.channels / blocks)
        vectors = blocks * down.window * math.ceil(run / lanes)
        pieces = math.ceil(vectors / 12)
        terms = 64 if self.of_weights else min(64, self.filters)
        each = density * (0.8 * vectors + 4.2 * pieces) + blocks * 6 / lanes
        each += (1.5 * vectors + 14 * pieces) / terms
        sparse = each * self.images * down.steps * across.steps * self.filters
        weights = down.window * across.window * self.channels * self.filters
        sparse += 6 * weights * (self.images if self.strides[-1] else 1)
        others, columns = self.channels, self.filters
        if not self.of_weights:
            others, columns = columns, others
        # With one vector of columns, the dense kernel waits for its loads.
        row = max(1.3, math.ceil(columns / lanes))
        return sparse / max(1, self.images * down.taps() * across.taps() * others * row)


@dataclasses.dataclass
class SparseProduct(Product):
    """`b` has the zeros. Its one region has only the sizes, as of a matrix product."""

    kernel: ClassVar[str] = "sparse_product"
    convolution: Any = None
    orders: Sequence[Sequence[int]] = ()  # For each factor, its axes as they are read.

    def encoded(self) -> list[int]:
        return jax.tree.leaves(self.convolution)

    def __call__(self, a: jax.Array, b: jax.Array, *extras: Any) -> list[jax.Array]:
        return super().__call__(*map(lax.transpose, (a, b), self.orders), *extras)


def convolution(node: Node, densities: Sequence[float]) -> SparseProduct | None:
    """Returns the cheapest call that skips zeros, if it should be the faster."""
    if node.params["batch_group_count"] > 1 or len(node.output.shape) not in (3, 4):
        return None
    options = [
        (product.convolution.cost(share), product)
        for share, form in zip(densities, (_of_images, _of_weights), strict=True)
        if share < 1 and (product := form(node))
    ]
    cost, best = min(options, key=lambda option: option[0], default=(0, None))
    return best if cost <= _MOST_COST else None


def _of_images(node: Node) -> SparseProduct | None:
    """Each element of the left factor adds a multiple of the window to the result."""
    params, (g, kernel) = node.params, node.inputs
    if params["feature_group_count"] > 1:
        return None
    lhs, rhs, out = params["dimension_numbers"]
    result, sizes = Result(node, limited={out[0]}), Sizes()
    result.make_minor(out[1])
    shape, weights = result.shape, views.of(kernel)
    stored = [axis for axis in result.order if shape[axis] > 1]
    if stored != [axis for axis in _channels_last(out) if shape[axis] > 1]:
        return None
    if {*params["window_strides"], *params["rhs_dilation"]} != {1}:
        return None
    slides = [
        _Slide(shape[k], g.shape[i], kernel.shape[j], step, kernel.shape[j] - 1 - low)
        for i, j, k, step, (low, _) in zip(
            *(lhs[2:], rhs[2:], out[2:], params["lhs_dilation"], params["padding"]),
            strict=True,
        )
    ]
    # The window is reversed, since it moves over the result.
    start = weights.offset + sum(
        (kernel.shape[j] - 1) * weights.strides[j] for j in rhs[2:]
    )
    strides = [-weights.strides[j] for j in rhs[2:]] + [
        weights.strides[j] for j in rhs[:2]
    ]
    sizes.number(result.limits.get(out[0]))
    counts = shape[out[0]], shape[out[1]], g.shape[lhs[1]]
    described = _described(False, counts, slides, start, [*strides, 0])
    orders = range(len(weights.base.shape)), _channels_last(lhs)
    return _product(weights.base, g, sizes, result, described, orders)


def _of_weights(node: Node) -> SparseProduct | None:
    """Each element of the right factor adds a multiple of a patch of the left one.

    Under `vmap(grad(loss))` each image is a group, and has a gradient of its own.
    """
    params, shape = node.params, node.output.shape
    lhs, rhs, out = params["dimension_numbers"]
    groups, sizes = params["feature_group_count"], Sizes()
    summed = ((lhs[1],), (rhs[1],)) if groups == 1 else ((), ())
    x, g, limits = contractions.unmasked(node, *summed)
    result, to, apart = convolutions.grouped_result(node, groups, limited=set())
    if {*params["window_strides"], *params["lhs_dilation"]} != {1}:
        return None
    slides = [
        _Slide(x.shape[i], g.shape[j], shape[k], step, low)
        for i, j, k, step, (low, _) in zip(
            *(lhs[2:], rhs[2:], out[2:], params["rhs_dilation"], params["padding"]),
            strict=True,
        )
    ]
    strides = [*(to[k] for k in (*out[2:], out[0])), 1, apart if groups > 1 else 0]
    sizes.number(limits.get(0))
    counts = x.shape[lhs[1]], x.shape[lhs[0]], g.shape[rhs[0]] // groups
    orders = [(spec[1], *spec[2:], spec[0]) for spec in (lhs, rhs)]
    if groups > 1:
        merged = patterns.merged(g, rhs[0], groups)
        if not merged or groups != x.shape[lhs[1]]:
            return None
        g, order = merged
        orders[1] = order[rhs[0]], *(order[i + (i >= rhs[0])] for i in orders[1])
        # An axis of size 1 may lie anywhere.
        if (long := [a for a in orders[1] if g.shape[a] > 1]) == sorted(long):
            orders[1] = tuple(range(len(g.shape)))
    described = _described(True, counts, slides, 0, strides)
    return _product(x, g, sizes, result, described, orders)


def _channels_last(spec: Sequence[int]) -> tuple[int, ...]:
    return spec[0], *spec[2:], spec[1]


def _described(
    of_weights: bool,
    counts: tuple[int, int, int],
    slides: list[_Slide],
    start: int,
    strides: list[int],
) -> _Convolution:
    """A signal is an image of one row."""
    down, across = [_Slide(1, 1, 1, 1, 0), *slides][-2:]
    return _Convolution(of_weights, *counts, down, across, start, (0, *strides)[-5:])


def _product(
    a: Value, b: Value, sizes: Sizes, result: Result, c: _Convolution, orders: Any
) -> SparseProduct | None:
    frame = math.prod(
        s.size + s.steps * s.stride + s.window + abs(s.border)
        for s in (c.down, c.across)
    )
    if frame > _LARGEST_FRAME:
        return None
    columns = c.filters if c.of_weights else c.channels
    work = b.aval.size * c.down.window * c.across.window * c.channels
    size = result.value.aval.size
    rows, terms = Axis(size // columns, 0, 0, columns), Axis(work // size, 0, 0, 0)
    region = Region(0, 0, 0, Axis(columns, 0, 0, 1), [], [rows], [terms])
    return SparseProduct(a, b, [region], sizes, result, convolution=c, orders=orders)
