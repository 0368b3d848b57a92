"""Takes `Padded` arrays apart, puts them together, and names their varying axes.

Padding assumes that two axes with the same `Dim` have the same size. So an axis gets a
new name wherever that could be false, as for two batches from one iterator.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Size
from tff_xla._src.passes.padding import Dim, Padded

_serial = itertools.count()


def new_name() -> str:
    """Returns a name that no `Dim` has."""
    return f"dataset/{next(_serial)}"


def wrap(
    data: jax.Array, sizes: Sequence[Size | jax.Array], dims: Sequence[Dim | None]
) -> jax.Array | Padded:
    """Returns `data`, as `Padded` if it has a padded axis."""
    if not any(dims):
        return data
    kept = [
        dim and jnp.asarray(n, np.int32) for n, dim in zip(sizes, dims, strict=True)
    ]
    return Padded(data, tuple(kept), tuple(dims))


def unwrap(x: jax.Array | Padded) -> tuple[jax.Array, list[Any], list[Dim | None]]:
    """Returns the data, the true size of each axis, and its `Dim` or `None`."""
    if not isinstance(x, Padded):
        return x, list(x.shape), [None] * x.ndim
    axes = zip(x.sizes, x.data.shape, strict=True)
    return x.data, [n if size is None else size for size, n in axes], list(x.dims)


def renamer() -> Callable[[jax.Array | Padded], jax.Array | Padded]:
    """Returns a function that gives an array's `Dim`s new names, consistently."""
    names: dict[Any, str] = collections.defaultdict(new_name)

    def rename(x: jax.Array | Padded) -> jax.Array | Padded:
        data, sizes, dims = unwrap(x)
        return wrap(
            data, sizes, [d and dataclasses.replace(d, name=names[d]) for d in dims]
        )

    return rename


def fit(
    data: jax.Array, shape: Sequence[Any], filler: jax.Array | int = 0
) -> jax.Array:
    """Pads or crops the end of each axis."""
    widths = [(0, n - old, 0) for n, old in zip(shape, data.shape, strict=True)]
    return lax.pad(data, jnp.asarray(filler, data.dtype), widths)


def common(
    firsts: Sequence[Any], seconds: Sequence[Any]
) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Returns a function that gives elements like either one the same type."""
    names: dict[Any, str] = collections.defaultdict(new_name)

    def axes(x: jax.Array | Padded) -> list[Any]:
        data, _, dims = unwrap(x)
        return [dim or size for dim, size in zip(dims, data.shape, strict=True)]

    def union(a: Any, b: Any) -> Any:
        if a == b:
            return a
        bounds = [getattr(x, "bound", x) for x in (a, b)]
        empty = any(getattr(x, "may_be_empty", x == 0) for x in (a, b))
        return Dim(names[a, b], max(bounds), empty)

    pairs = [(axes(a), axes(b)) for a, b in zip(firsts, seconds, strict=True)]
    if any(len(a) != len(b) for a, b in pairs):
        raise errors.NotCompilableError("the rank of a dataset's elements varies")
    layouts = [list(map(union, a, b)) for a, b in pairs]

    def convert(x: jax.Array | Padded, layout: list[Any]) -> jax.Array | Padded:
        data, sizes, _ = unwrap(x)
        dims = [axis if isinstance(axis, Dim) else None for axis in layout]
        return wrap(fit(data, [getattr(a, "bound", a) for a in layout]), sizes, dims)

    return lambda element: tuple(map(convert, element, layouts))
