"""The ranges of sizes that one trace of a function covers."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import scopes
from tff_xla._src.base.types import ArrayLike
from tff_xla._src.passes.padding.values import Dim

T = TypeVar("T")
Box = Mapping[Dim, range]  # A range of sizes for each `Dim`.

_limits = contextvars.ContextVar[tuple[int, ...]]("limits", default=())


def limited_by(dims: Collection[Dim]) -> contextlib.AbstractContextManager[object]:
    """Surrounds the trace and the evaluation of a function of these sizes."""
    own = (dim.most_cases for dim in dims if dim.most_cases)
    return scopes.setting(_limits, (*_limits.get(), *own))


def allowed(cases: int) -> int:
    """Returns `cases`, or fewer if a size of the function being traced asks for it."""
    return min((cases, *_limits.get()))


def whole(dim: Dim) -> range:
    """Returns the sizes of `dim` but 0, since JAX takes a symbol to be at least 1."""
    return range(dim.least, dim.bound + 1)


def single(size: int) -> range:
    return range(size, size + 1)


def cut(sizes: range, places: Collection[int]) -> list[range]:
    """Starts a new range at each of `places`. The largest sizes come first."""
    edges = [sizes.start, *sorted(p for p in places if p in sizes[1:]), sizes.stop]
    return [range(*pair) for pair in itertools.pairwise(edges)][::-1]


def count(choices: Mapping[Dim, Sequence[object]]) -> int:
    return math.prod(map(len, choices.values()))


def combinations(choices: Mapping[Dim, Sequence[T]]) -> Iterator[dict[Dim, T]]:
    for each in itertools.product(*choices.values()):
        yield dict(zip(choices, each, strict=True))


def index(boxes: Sequence[Box], sizes: Mapping[Dim, jax.Array]) -> ArrayLike:
    """Returns the number of the box that holds the run-time `sizes`."""
    if len(boxes) == 1:
        return np.int32(0)
    inside = jnp.ones(len(boxes), bool)
    for dim, size in sizes.items():
        ends = [(box[dim].start, box[dim].stop) for box in boxes]
        starts, stops = np.array(ends, np.int32).T
        inside &= (starts <= size) & (size < stops)
    return lax.argmax(inside, 0, np.int32)
