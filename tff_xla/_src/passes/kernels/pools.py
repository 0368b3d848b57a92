"""Max-pooling and its gradient, for up to two axes before a contiguous last one."""

import math
from typing import Any

import jax
import numpy as np
from jax import lax

from tff_xla._src.passes import patterns
from tff_xla._src.passes.graph import Node, Shape
from tff_xla._src.passes.kernels import library, regions

_LARGEST_WINDOW = 64
_ELEMENTS_PER_THREAD = 2**18


def _plan(shape: Shape, pooled: Shape, params: Any) -> list[int] | None:
    """Returns the most parts, and then the fields of `Pool` in `pools.h`."""
    dilations = *params.get("base_dilation", ()), *params.get("window_dilation", ())
    if set(dilations) - {1} or np.min(params["padding"], initial=0) < 0:
        return None
    borders = (low for low, _ in params["padding"])
    window, strides = params["window_dimensions"], params["window_strides"]
    slides = list(zip(shape, pooled, window, strides, borders, strict=True))
    moving = [i for i, s in enumerate(slides) if s != (s[0], s[0], 1, 1, 0)]
    if not moving or moving[-1] - moving[0] > 1 or math.prod(window) > _LARGEST_WINDOW:
        return None
    images, channels = math.prod(shape[: moving[0]]), math.prod(shape[moving[-1] + 1 :])
    if channels < regions.FEWEST_COLUMNS or math.prod(shape) >= 2**31:
        return None
    down, across = [(1, 1, 1, 1, 0), *(slides[axis] for axis in moving)][-2:]
    parts = min(images, math.prod(shape) // _ELEMENTS_PER_THREAD)
    return [parts, images, channels, *down, *across]


def maximum(node: Node) -> None:
    [x], shape = node.inputs, node.output.shape
    if plan := _plan(x.shape, shape, node.params):

        def run(x: jax.Array) -> list[jax.Array]:
            return [library.call("max_pool", [x], shape, [0, *plan])]

        node.replace("tff_xla_max_pool", run, [x])


def gradient(node: Node) -> None:
    """It also does the gradient of a ReLU before the pool."""
    g, x = inputs = list(node.inputs)
    plan = _plan(x.shape, g.shape, node.params)
    if not plan or node.params["select_prim"] is not lax.ge_p:
        return
    if gate := patterns.gate(node.output):
        node, inputs = gate.node, [g, x, gate.x]

    def run(*args: jax.Array) -> list[jax.Array]:
        code = gate.code if gate else 0
        return [library.call("max_pool_gradient", args, x.shape, [code, *plan])]

    node.replace("tff_xla_max_pool_gradient", run, inputs)
