"""Ops that turn numbers into positions, or make evenly spaced ones."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects
from tff_xla._src.tensorflow.arrays import rounding
from tff_xla._src.tensorflow.graph import Node, rule
from tff_xla._src.tensorflow.strings.string_tensors import moves_strings
from tff_xla._src.tensorflow.values import tensors


@rule("OneHot", defaults={"axis": -1})
@moves_strings
def _one_hot(
    node: Node, indices: jax.Array, depth: jax.Array, on: jax.Array, off: jax.Array
) -> jax.Array:
    axis = indices.ndim if node["axis"] == -1 else node["axis"]
    shape = (*indices.shape[:axis], tensors.size(depth), *indices.shape[axis:])
    dtype = jnp.promote_types(indices.dtype, np.int32)
    places = lax.broadcasted_iota(dtype, shape, axis)
    return jnp.where(jnp.expand_dims(indices.astype(dtype), axis) == places, on, off)


@rule("UnravelIndex")
def _unravel_index(node: Node, indices: jax.Array, dims: jax.Array) -> jax.Array:
    effects.check(dims > 0, f"The sizes must be positive, in {node}.")
    inside = (indices >= 0) & (indices < jnp.prod(dims))
    effects.check(inside, f"An index is out of bound, in {node}.")
    digits = []
    for size in reversed(list(dims)):
        indices, digit = jnp.divmod(indices, size)
        digits.append(digit)
    return jnp.stack(digits[::-1])


@rule("LinSpace")
def _lin_space(
    node: Node, start: jax.Array, stop: jax.Array, n: jax.Array
) -> jax.Array:
    if (count := tensors.integer(n, "the count")) <= 0:
        raise ValueError(f"The count must be positive, not {count}.")
    if count == 1:
        return start[None]
    step = rounding.quotient(stop - start, count - 1)
    offsets = rounding.product(step, lax.iota(start.dtype, count))
    return (start + offsets).at[0].set(start).at[-1].set(stop)
