"""Tells a difference between two flat values from rounding."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import sequences, structures

_NUDGE = 4  # Units in the last place.
_MARGIN = 8  # A few nudged runs do not find the largest change.


def tensors(value: object) -> Iterator[np.ndarray]:
    """Yields a tensor, or all those of a sequence, on the host."""
    if isinstance(value, sequences.Listed):
        yield from (x for row in value.elements for own in row for x in tensors(own))
    else:
        yield np.asarray(multihost.fetch(value))


def difference(got: Any, want: Any, nearby: Sequence[object] = ()) -> str | None:
    """Describes it, unless it is as small as those between `want` and `nearby`."""
    ours, theirs = list(tensors(got)), list(tensors(want))
    if len(ours) != len(theirs):
        return f"a sequence of {len(got.elements)}, not {len(want.elements)}, elements"
    others = [own for value in nearby if len(own := list(tensors(value))) == len(ours)]
    for x, y, *near in zip(ours, theirs, *others, strict=True):
        if x.shape != y.shape:
            return f"{structures.describe(x)}, not {structures.describe(y)}"
        if (wrong := _wrong(x, y, [z for z in near if z.shape == y.shape])).any():
            index = tuple(np.argwhere(wrong)[0].tolist())
            return f"{x[index]}, not {y[index]}" + f", at {list(index)}" * bool(index)
    return None


def nudged(value: object, rng: np.random.Generator) -> sequences.FlatValue:
    """Changes the last bits, but not of 0 and 1, nor so that a label rounds down."""
    if isinstance(value, sequences.Listed):
        return value.restructure(lambda row: tuple(nudged(x, rng) for x in row))
    [x] = tensors(value)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    steps = rng.integers(-_NUDGE, _NUDGE + 1, x.shape)
    steps = np.where(x == np.round(x), abs(steps) * (abs(x) > 1), steps)
    return np.asarray(x * (1 + steps * _epsilon(x.dtype)), x.dtype)


def _wrong(got: np.ndarray, want: np.ndarray, nearby: list[np.ndarray]) -> np.ndarray:
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        return np.asarray(np.all([got != x for x in (want, *nearby)], 0))
    epsilon = _epsilon(want.dtype)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want, *nearby = (x.astype(wide) for x in (got, want, *nearby))
    with np.errstate(all="ignore"):
        moved = max((_largest(x - want) for x in nearby), default=0)
        room = epsilon**0.75 * _largest(want) + _MARGIN * moved
        return ~np.isclose(got, want, epsilon**0.6, room, equal_nan=True)


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x).max(initial=0, where=np.isfinite(x)))


def _epsilon(dtype: np.dtype) -> float:
    """By default a GPU rounds the factors of a product to TF32, a TPU to bfloat16."""
    own, platform = float(jnp.finfo(dtype).eps), jax.default_backend()
    exact = jax.default_matmul_precision.value in ("float32", "highest")
    if platform == "cpu" or exact or dtype != np.float32:
        return own
    return 2**-7 if platform == "tpu" else 2**-10
