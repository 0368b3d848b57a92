"""Asks for huge pages for a large program's temporary arrays.

XLA keeps them in one block on each device, which it allocates anew for each call. In
pages of 4 KiB, the faults then take a tenth of a round. Most Linux systems give huge
pages only to memory that asks for them, as NumPy's large arrays do.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Array, Aval, DType, Jaxpr, Shape
from tff_xla._src.passes import thresholds
from tff_xla._src.passes.pipeline import Pass, Pipeline

HUGE_PAGES = Pass("huge_pages")


def advised(count: Array, client: Jaxpr, pipeline: Pipeline) -> Array:
    """Returns the int32 `count`, once the block has asked, if `client` is large."""
    results = (var for eqn in jaxprs.walk(client) for var in eqn.outvars)
    small = sum(_sizes(results)) < thresholds.HUGE_PAGE_ELEMENTS
    if small or not pipeline.use(HUGE_PAGES):
        return count
    # The kernel finds the block by this array, which is never written. XLA would put a
    # smaller one in the buffer of one of the program's results, such as a new weight.
    size = max(_sizes(client.outvars), default=0) + 2**10
    return _call(count, (size,))[0]


def blank(
    pipeline: Pipeline, numbers: Iterator[int], shape: Shape, dtype: DType
) -> jax.Array:
    """Returns an array to be filled. A large one is not cleared, and its block asks.

    XLA would make one array of two that do not differ in one of `numbers`, and copy it.
    """
    large = math.prod(shape) >= thresholds.HUGE_PAGE_STORED and dtype == np.float32
    if large and pipeline.use(HUGE_PAGES):
        return _call(np.int32(next(numbers)), shape)[1]
    return jnp.zeros(shape, dtype)


def _call(number: Any, shape: Shape) -> Sequence[jax.Array]:
    marker = jax.ShapeDtypeStruct(shape, np.float32)
    shapes = jax.ShapeDtypeStruct((), number.dtype), marker
    return jax.ffi.ffi_call("tff_xla_huge_pages", shapes)(number)


def _sizes(atoms: Iterable[Any]) -> Iterator[int]:
    return (atom.aval.size for atom in atoms if isinstance(atom.aval, Aval))
