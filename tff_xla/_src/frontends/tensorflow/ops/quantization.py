"""Rounds floats to a grid, as training for a quantised model does."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.frontends.tensorflow.arrays.rounding import product, quotient, rounded
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.passes import effects

_FAKE = {"min": -6.0, "max": 6.0, "num_bits": 8, "narrow_range": False}
_SYMMETRIC = {
    "signed_input": True,
    "num_bits": 8,
    "range_given": False,
    "round_mode": "HALF_TO_EVEN",
    "narrow_range": False,
    "axis": -1,
}


def _grid(node: Node, x: jax.Array, limits: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the ends of a grid that holds zero, its step, and the step's inverse."""
    low, high = limits or (jnp.float32(node["min"]), jnp.float32(node["max"]))
    first, last = int(node["narrow_range"]), 2 ** node["num_bits"] - 1
    step = quotient(high - low, float(last - first))
    zero = lax.round(jnp.clip(first - quotient(low, step), first, last))
    ends = [product(end - zero, step) for end in (first, last)]
    inverse = quotient(float(last - first), high - low)
    return [lax.broadcast_to_rank(v, x.ndim) for v in (*ends, step, inverse)]


def _is_unset(x: jax.Array, limits: Sequence[jax.Array]) -> jax.Array | bool:
    if not limits:
        return False
    return lax.broadcast_to_rank((limits[0] == 0) & (limits[1] == 0), x.ndim)


@rule(
    "FakeQuantWithMinMaxArgs",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsPerChannel",
    defaults=_FAKE,
)
def _fake_quantize(node: Node, x: jax.Array, *limits: jax.Array) -> jax.Array:
    low, high, step, inverse = _grid(node, x, limits)
    zero = jnp.floor(product(-low, inverse) + 0.5)
    scaled = product(jnp.clip(x, low, high) - low, inverse)
    level = jnp.floor(rounded(scaled - zero) + 0.5)
    return jnp.where(_is_unset(x, limits), 0, level * step)


@rule("FakeQuantWithMinMaxArgsGradient", defaults=_FAKE)
def _fake_quantize_grad(
    node: Node, g: jax.Array, x: jax.Array, *limits: jax.Array
) -> jax.Array:
    low, high, _, _ = _grid(node, x, limits)
    return jnp.where((x >= low) & (x <= high) | _is_unset(x, limits), g, g * 0)


@rule(
    "FakeQuantWithMinMaxVarsGradient",
    "FakeQuantWithMinMaxVarsPerChannelGradient",
    outputs=("backprops_wrt_input", "backprop_wrt_min", "backprop_wrt_max"),
    defaults=_FAKE,
)
def _fake_quantize_grads(
    node: Node, g: jax.Array, x: jax.Array, *limits: jax.Array
) -> tuple[jax.Array, ...]:
    low, high, _, _ = _grid(node, x, limits)
    axes = range(x.ndim - limits[0].ndim)
    # The ends of an unset grid are NaN, so nothing is beyond them.
    ends = [jnp.where(beyond, g, 0).sum(tuple(axes)) for beyond in (x < low, x > high)]
    return _fake_quantize_grad(node, g, x, *limits), *ends


def _per_slice(node: Node, x: jax.Array) -> tuple[int, ...]:
    """Returns the axes along which the range is shared."""
    return tuple(axis for axis in range(x.ndim) if axis != node["axis"])


@rule("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4", defaults=_SYMMETRIC)
def _quantize(node: Node, x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    if x.dtype != np.float32:
        raise NotImplementedError("Only float32 can be quantised.")
    axes = _per_slice(node, x)
    if node["range_given"]:
        effects.check(low <= high, f"The range is empty, in {node}.")
    else:
        low, high = x.min(axes, initial=np.inf), x.max(axes, initial=-np.inf)
    low, high = (lax.expand_dims(end, axes) for end in (low, high))
    last = 2.0 ** (node["num_bits"] - node["signed_input"]) - 1
    first = -last - (not node["narrow_range"]) if node["signed_input"] else 0.0
    ends = [(first, low), (last, high)]
    largest = np.finfo(np.float32).max
    below, above = (jnp.where(q * v > 0, quotient(q, v), largest) for q, v in ends)
    by_low, scale = below < above, jnp.minimum(below, above)
    step = jnp.where(by_low, quotient(low, first), quotient(high, last))
    if node["range_given"]:
        low = jnp.where(by_low, low, first * step)
        x = jnp.clip(x, low, jnp.where(by_low, last * step, high))
    scaled = product(x, scale)
    is_up = node["round_mode"] == "HALF_UP"
    level = jnp.floor(scaled + 0.5) if is_up else jnp.round(scaled)
    return product(level, step)


@rule(
    "QuantizeAndDequantizeV4Grad",
    outputs=("input_backprop", "input_min_backprop", "input_max_backprop"),
    defaults=_SYMMETRIC,
)
def _quantize_grads(
    node: Node, g: jax.Array, x: jax.Array, low: jax.Array, high: jax.Array
) -> tuple[jax.Array, ...]:
    axes = _per_slice(node, x)
    inside = (x >= lax.expand_dims(low, axes)) & (x <= lax.expand_dims(high, axes))
    return jnp.where(inside, g, g * 0), jnp.zeros_like(low), jnp.zeros_like(high)
