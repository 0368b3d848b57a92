"""Finds sizes to try for a function that takes only some, such as one size of cohort.

They only serve to find its result's type. Each call traces it at the true sizes.
"""

import re
import traceback
from collections.abc import Iterator
from types import FrameType

import jax
import numpy as np

_MOST = 16


def suggested_by(error: Exception) -> list[int]:
    """Returns the numbers in an error's message, then the sizes that its code knew."""
    sizes = [int(word) for word in re.findall(r"\b\d{1,9}\b", str(error))]
    sizes += [size + 1 for size in sizes[-2:]]  # The code may have dropped a row.
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "jax":
            sizes += [size for value in _values(frame) for size in _sizes(value)]
    return list(dict.fromkeys(size for size in sizes if 2 < size < 2**31))[:_MOST]


def _values(frame: FrameType) -> Iterator[object]:
    """Yields its variables and constants, and the attributes that it may read."""
    names = frame.f_code.co_names
    for value in [*frame.f_locals.values(), *map(frame.f_globals.get, names)]:
        yield value
        yield from map(getattr(value, "__dict__", {}).get, names)
    yield from frame.f_code.co_consts


def _sizes(value: object) -> tuple[int, ...]:
    if isinstance(value, int | np.integer):
        return (int(value),)
    if isinstance(value, np.ndarray | jax.Array):
        return tuple(size for size in value.shape if isinstance(size, int))
    return (len(value),) if isinstance(value, list | tuple | dict | range) else ()
