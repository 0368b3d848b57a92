"""Pooling, and the other ops that look at each position of a sliding window in turn."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.arrays import rounding, windows
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_TIE = 1e-5  # In 3D, all elements this close to the maximum get its whole gradient.


def _window(node: Node, given: Sequence[jax.Array] = ()) -> list[tuple[int, ...]]:
    """Returns the window and the strides, which the V2 ops take as inputs."""
    if given:
        return [tensors.integers(x, "the window") for x in given]
    return [node["ksize"], node["strides"]]


def _maxima(node: Node, x: jax.Array, *given: jax.Array) -> jax.Array:
    window, strides = _window(node, given)
    borders = windows.borders(node, x.shape, window, strides)
    return lax.reduce_window(x, _lowest(x.dtype), lax.max, window, strides, borders)


def _lowest(dtype: np.dtype) -> np.ndarray:
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return np.array(-np.inf if is_float else jnp.iinfo(dtype).min, dtype)


def _floored(x: jax.Array) -> jax.Array:
    """Raises NaN and -inf to the lowest finite number, where a 2D maximum starts."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    floor = jnp.finfo(x.dtype).min
    return jnp.where(x > floor, x, floor)


@rule("MaxPool", "MaxPoolV2", "MaxPool3D")
def _max_pool(node: Node, x: jax.Array, *given: jax.Array) -> jax.Array:
    return _maxima(node, x if node.op == "MaxPool3D" else _floored(x), *given)


@rule("MaxPoolGrad", "MaxPoolGradV2")
def _max_pool_grad(
    node: Node, x: jax.Array, y: jax.Array, g: jax.Array, *given: jax.Array
) -> jax.Array:
    # In both, the first of equal elements gets the gradient.
    return jax.vjp(lambda x: _maxima(node, x, *given), _floored(x))[1](g)[0]


@rule("MaxPool3DGrad")
def _max_pool_3d_grad(
    node: Node, x: jax.Array, y: jax.Array, g: jax.Array
) -> jax.Array:
    seen = windows.taps(node, x, -np.inf, *_window(node))
    ties = [jnp.abs(tap - y) < _TIE for tap in seen]

    def pick(dx: jax.Array) -> jax.Array:
        taps = windows.taps(node, dx, 0, *_window(node))
        first, *rest = (jnp.where(*pair, 0) for pair in zip(ties, taps, strict=True))
        return sum(rest, first)

    return jax.vjp(pick, x)[1](g)[0]


@rule("MaxPoolGradGrad", "MaxPoolGradGradV2")
def _at_maximum(
    node: Node, x: jax.Array, y: jax.Array, values: jax.Array, *given: jax.Array
) -> jax.Array:
    """Returns `values` at the first place in each window where `x` is `y`."""
    window = _window(node, given)
    inside = windows.taps(node, jnp.ones(x.shape, bool), False, *window)
    seen, taps = (windows.taps(node, z, 0, *window) for z in (x, values))
    result = jnp.zeros(y.shape, values.dtype)
    for real, tap, value in reversed(list(zip(inside, seen, taps, strict=True))):
        result = jnp.where(real & (tap == y), value, result)
    return result


@rule(
    "MaxPoolWithArgmax",
    outputs=("output", "argmax"),
    defaults={"Targmax": np.dtype(np.int64), "include_batch_in_index": False},
)
def _max_pool_with_argmax(node: Node, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    shape = x.shape if node["include_batch_in_index"] else x.shape[1:]
    places = lax.iota(node["Targmax"], math.prod(shape)).reshape(shape)
    y = _max_pool(node, x)
    return y, _at_maximum(node, x, y, jnp.broadcast_to(places, x.shape))


@rule("MaxPoolGradWithArgmax", defaults={"include_batch_in_index": False})
def _max_pool_grad_with_argmax(
    node: Node, x: jax.Array, g: jax.Array, places: jax.Array
) -> jax.Array:
    if not node["include_batch_in_index"]:
        rows = lax.broadcasted_iota(places.dtype, places.shape, 0)
        places += rows * math.prod(x.shape[1:])
    effects.check((places >= 0) & (places < x.size), f"An index is invalid in {node}.")
    return jnp.zeros(x.size, g.dtype).at[places].add(g).reshape(x.shape)


def _totals(node: Node, x: jax.Array) -> jax.Array:
    window, strides = _window(node)
    borders = windows.borders(node, x.shape, window, strides)
    zero = np.zeros((), x.dtype)
    return lax.reduce_window(x, zero, lax.add, window, strides, borders)


def _averaged(node: Node, totals: jax.Array, shape: Sequence[Size]) -> jax.Array:
    """Divides by how many elements of an input of `shape` are in each window."""
    window, strides = _window(node)
    count: int | jax.Array = math.prod(window)
    if any(ends != (0, 0) for ends in windows.borders(node, shape, window, strides)):
        shape = [1 if k == 1 else n for n, k in zip(shape, window, strict=True)]
        count = _totals(node, jnp.ones(shape, totals.dtype))
    return rounding.quotient(totals, count)


@rule("AvgPool", "AvgPool3D")
def _average_pool(node: Node, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, np.float32))
    return _averaged(node, _totals(node, wide), x.shape).astype(x.dtype)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def _average_pool_grad(node: Node, sizes: jax.Array, g: jax.Array) -> jax.Array:
    shape, wide = tensors.shape(sizes), g.astype(jnp.promote_types(g.dtype, np.float32))
    shares = _averaged(node, wide, shape)  # An exact quotient cannot be transposed.
    return windows.transposed(lambda x: _totals(node, x), shape, shares).astype(g.dtype)


@rule("ExtractImagePatches", "ExtractVolumePatches", defaults={"rates": ()})
def _patches(node: Node, x: jax.Array) -> jax.Array:
    taps = windows.taps(node, x, 0, node["ksizes"], node["strides"], node["rates"])
    return jnp.concatenate(list(taps), -1)


def _sums(node: Node, x: jax.Array, kernel: jax.Array, fill: float) -> jax.Array:
    """Returns the image plus the kernel, stacked by position in the window."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise NotImplementedError("Only floats can be dilated.")
    window = (1, *kernel.shape[:2], 1)
    taps = list(windows.taps(node, x, fill, window, node["strides"], node["rates"]))
    return jnp.stack(taps) + kernel.reshape(len(taps), 1, 1, 1, kernel.shape[2])


@rule("Dilation2D")
def _dilate(node: Node, x: jax.Array, kernel: jax.Array) -> jax.Array:
    sums = _sums(node, x, kernel, -np.inf)
    return jnp.nanmax(sums, 0, initial=jnp.finfo(x.dtype).min)


@rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def _dilate_grad(
    node: Node, x: jax.Array, kernel: jax.Array, g: jax.Array
) -> jax.Array:
    sums, pull = jax.vjp(lambda x, k: _sums(node, x, k, -np.inf), x, kernel)
    first = jax.nn.one_hot(jnp.nanargmax(sums, 0), len(sums), dtype=bool, axis=0)
    return pull(jnp.where(first, g[None], 0))[node.op.endswith("Filter")]
