"""Keeps a few long clients from slowing all the others.

Loops stop at a sequence's true length, but some arrays have a row for each element that
would fit: the order of a shuffle, or a batch of all the data. Where most clients are
far shorter than that, their code is compiled again for smaller capacities.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Array, Arrays, Jaxpr, PyTree
from tff_xla._src.compiler.lowering.client_inputs import RaggedInput
from tff_xla._src.compiler.lowering.local_calls import Env
from tff_xla._src.passes import targets
from tff_xla._src.passes.pipeline import Pipeline
from tff_xla._src.values.sequences import columns

_CAPACITIES = 2**24, 2**20, 2**16, 2**12, 2**8
_WASTE = 16  # A capacity may be this many times the mean length.
_LEAST = 2**12  # Up to this capacity, spare rows are not worth compiling again.
_SHARE = 4  # Nor are they if all other arrays are this many times as large.

Client = Callable[[Env, Array], PyTree]  # Takes the inputs and a slot.


def capacities(capacity: int, mean_length: float, clients: int) -> tuple[int, ...]:
    """Returns the smaller capacities that may be worth trying, the largest first."""
    if capacity <= _LEAST or clients <= _WASTE:  # So few cannot waste more than that.
        return ()
    found = []
    for smaller in _CAPACITIES:
        if 8 * smaller <= capacity and capacity > _WASTE * mean_length:
            found.append(capacity := smaller)
    return tuple(found)


def trace(
    client: Client, inputs: Env, pipeline: Pipeline
) -> tuple[jaxprs.Traced, Arrays]:
    """Traces `client` as a function of its slot, with a branch for short sequences."""
    whole, consts = jaxprs.trace(functools.partial(client, inputs), np.int32(0))
    uneven = {
        var: x
        for var, x in inputs.items()
        if targets.SHORT_CLIENTS in pipeline.passes
        and isinstance(x, RaggedInput)
        and x.lengths is not None
        and x.smaller_capacities
    }
    if not any(_matters(x.capacity, whole.pruned().jaxpr) for x in uneven.values()):
        return whole, consts
    smaller = {var: x.smaller() for var, x in uneven.items()}
    short, own = trace(client, inputs | smaller, pipeline)
    if not _same_layout(short.out_shape, whole.out_shape):  # It keeps a sequence.
        return whole, consts

    pipeline.use(targets.SHORT_CLIENTS)

    def either(slot: Array) -> PyTree:
        fits = [columns.row(x.lengths, slot) <= x.capacity for x in smaller.values()]
        branches = functools.partial(short, own), functools.partial(whole, consts)
        return lax.cond(functools.reduce(jnp.logical_and, fits), *branches, slot)

    return jaxprs.trace(either, np.int32(0))


def _matters(capacity: int, jaxpr: Jaxpr) -> bool:
    """Tells whether the arrays with a row for each element are much of the work."""
    avals: Any = (var.aval for eqn in jaxprs.walk(jaxpr) for var in eqn.outvars)
    shapes = [getattr(aval, "shape", ()) for aval in avals]
    spare = sum(math.prod(s) for s in shapes if any(n % capacity == 0 for n in s))
    return spare * _SHARE > sum(map(math.prod, shapes)) - spare


def _same_layout(a: PyTree, b: PyTree) -> bool:
    """Shardings are left out: a replayed trace names no mesh for its constants."""
    a, b = (jax.tree.map(lambda x: (x.shape, x.dtype), tree) for tree in (a, b))
    return jax.tree.flatten(a) == jax.tree.flatten(b)
