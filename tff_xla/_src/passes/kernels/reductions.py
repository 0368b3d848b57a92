"""Brings reductions into the forms that the loops of `fusion` are fastest for."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from tff_xla._src.passes import thresholds
from tff_xla._src.passes.graph import Node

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
