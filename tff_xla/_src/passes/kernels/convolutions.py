"""`conv_general_dilated` as a call of the product kernel.

JAX writes both gradients of a convolution as convolutions, so this serves all three.
No patches are gathered, and neither padding nor the holes of a dilation are multiplied.
"""

import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tff_xla._src.base import jaxprs
from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Value
from tff_xla._src.passes.kernels import contractions, regions, views
from tff_xla._src.passes.kernels.products import Product, Result, Sizes
from tff_xla._src.passes.kernels.regions import Axis

_MOST_REGIONS = 1024
_FEW_ROWS = 8
_LONGEST_CHAIN = 2**13  # Terms that can be added one by one, and stay exact enough.


class _Span(NamedTuple):
    """Outputs along one spatial axis that use the same taps of the window."""

    output: int  # The first.
    outputs: int
    tap: int
    taps: int
    pixel: int  # What the first tap of the first output reads.


@dataclasses.dataclass(frozen=True)
class _Slide:
    """How the window moves along one spatial axis."""

    pixels: int
    taps: int
    outputs: int
    stride: int
    border: int
    dilation: int
    window_dilation: int

    @property
    def output_step(self) -> int:
        """Outputs this far apart meet the holes of the dilation alike."""
        return self.dilation // math.gcd(self.dilation, self.stride)

    @property
    def tap_step(self) -> int:
        return self.dilation // math.gcd(self.dilation, self.window_dilation)

    def _taps(self, output: int) -> tuple[int, int]:
        """Returns the first tap that lies on a pixel, and how many do."""
        start, step = output * self.stride - self.border, self.window_dilation
        low = max(0, -(start // step))
        end = min(self.taps, ((self.pixels - 1) * self.dilation - start) // step + 1)
        for tap in range(low, min(end, low + self.tap_step)):
            if (start + tap * step) % self.dilation == 0:
                return tap, len(range(tap, end, self.tap_step))
        return 0, 0

    def spans(self) -> list[_Span]:
        spans = []
        for phase in range(self.output_step):
            outputs = range(phase, self.outputs, self.output_step)
            for (tap, taps), group in itertools.groupby(outputs, self._taps):
                first, *rest = group
                place = first * self.stride - self.border + tap * self.window_dilation
                pixel = place // self.dilation if taps else 0
                spans.append(_Span(first, 1 + len(rest), tap, taps, pixel))
        return spans

    def axes(self, span: _Span, a: int, b: int, out: int) -> list[Axis]:
        """Returns the span's outputs and its taps, given the strides of this axis."""
        per_output = self.output_step * self.stride // self.dilation
        per_tap = self.tap_step * self.window_dilation // self.dilation
        return [
            Axis(span.outputs, a * per_output, 0, out * self.output_step),
            Axis(span.taps, a * per_tap, b * self.tap_step, 0),
        ]


def _slides(shape: Any, window: Any, outputs: Any, params: Any) -> list[_Slide]:
    lhs, rhs, out = params["dimension_numbers"]
    return [
        _Slide(
            shape[lhs[2 + i]],
            window[rhs[2 + i]],
            outputs[out[2 + i]],
            params["window_strides"][i],
            params["padding"][i][0],
            params["lhs_dilation"][i],
            params["rhs_dilation"][i],
        )
        for i in range(len(lhs) - 2)
    ]


def convolution(node: Node) -> Product | None:
    params, (shape, window) = node.params, (x.shape for x in node.inputs)
    lhs, rhs, out = params["dimension_numbers"]
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    summed = ((lhs[1],), (rhs[1],)) if by_feature == 1 else ((), ())
    x, kernel, limits = contractions.unmasked(node, *summed)
    outputs, sizes = node.output.shape, Sizes()
    groups, examples = by_feature * by_batch, outputs[out[0]]
    features, channels = outputs[out[1]] // groups, window[rhs[1]]
    slides = _slides(shape, window, outputs, params)
    result, to, to_group = grouped_result(node, groups, limited={out[0]})
    a, (b, b_group) = views.of(x), _grouped_view(kernel, rhs[0], groups)
    prepare = None
    if groups == 1 and examples < _FEW_ROWS and _is_worth_padding(slides, params):
        prepare = functools.partial(jaxprs.bordered, params=params, space=lhs[2:])
        borders = dict(zip(lhs[2:], map(sum, params["padding"]), strict=True))
        shape = tuple(size + borders.get(axis, 0) for axis, size in enumerate(shape))
        a = views.View(x, 0, views.row_major(shape))
        slides = _slides(shape, window, outputs, params)
        slides = [dataclasses.replace(slide, border=0) for slide in slides]

    apart = (
        channels * a.strides[lhs[1]] if by_batch == 1 else examples * a.strides[lhs[0]]
    )
    feature = Axis(features, 0, b.strides[rhs[0]], to[out[1]])
    group = Axis(groups, apart, b_group, to_group)
    column, other = (group, feature) if features == 1 < groups else (feature, group)
    if groups > 1 and (column.size < regions.FEWEST_COLUMNS or column.a not in (0, 1)):
        return None
    rows, terms = sizes.number(result.limits.get(out[0])), sizes.number(limits.get(0))
    common = [
        other,
        Axis(examples, a.strides[lhs[0]], 0, to[out[0]], rows),
        Axis(channels, a.strides[lhs[1]], b.strides[rhs[1]], 0, terms),
    ]
    spans = [slide.spans() for slide in slides]
    if math.prod(map(len, spans)) > _MOST_REGIONS:
        return None
    spatial = zip(lhs[2:], rhs[2:], out[2:], strict=True)
    strides = [(a.strides[i], b.strides[j], to[k]) for i, j, k in spatial]

    def region(spans: tuple[_Span, ...]) -> regions.Region:
        axes, starts = list(common), np.array([a.offset, b.offset, 0])
        for slide, span, steps in zip(slides, spans, strides, strict=True):
            axes += slide.axes(span, *steps)
            starts += np.multiply((span.pixel, span.tap, span.output), steps)
        return regions.region(*starts.tolist(), column._replace(out=1), axes)  # type: ignore[call-arg]

    parts = list(map(region, itertools.product(*spans)))
    depth = channels * math.prod(slide.taps for slide in slides)
    in_order = len(parts) > 1 and depth <= _LONGEST_CHAIN
    return Product(a.base, b.base, parts, sizes, result, in_order, prepare)


def grouped_result(
    node: Node, groups: int, limited: set[int]
) -> tuple[Result, list[int], int]:
    """Also returns the strides of the node's axes, and that of the groups."""
    axis = node.params["dimension_numbers"].out_spec[1]
    features = node.output.shape[axis] // groups
    user = patterns.splitting(node.output, axis, groups)
    if user and groups > 1 and features > 1:
        result = Result(user, limited=set())
        result.make_minor(axis + 1)
        strides = result.strides()
        return result, strides, strides.pop(axis)
    result = Result(node, limited)
    result.make_minor(axis)
    return result, result.strides(), features * result.strides()[axis]


def _grouped_view(kernel: Value, axis: int, groups: int) -> tuple[views.View, int]:
    """Also returns the stride of the groups, which need not lie side by side."""
    if not (merged := patterns.merged(kernel, axis, groups)):
        view = views.of(kernel)
        return view, kernel.shape[axis] // groups * view.strides[axis]
    source, order = merged
    view = views.of(source)
    strides = [view.strides[i] for i in order]
    apart = strides.pop(axis)
    return dataclasses.replace(view, strides=tuple(strides)), apart


def _is_worth_padding(slides: list[_Slide], params: dict[str, Any]) -> bool:
    """In the gradient of a first layer's kernel, each region would have few rows."""
    gradient = math.prod(s.taps for s in slides) > math.prod(s.outputs for s in slides)
    plain = (
        set(params["lhs_dilation"]) == {1} and np.min(params["padding"], initial=0) >= 0
    )
    return gradient and plain and bool(np.any(params["padding"]))
