"""Max-pooling whose windows tile the input, as slices instead of a windowed loop."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.pipeline import Rewrite
from tff_xla._src.passes.rewrites.layouts import laid_out

_LARGEST_WINDOW = 16


def _tiles(x: jax.Array, params: dict[str, Any]) -> jax.Array | None:
    """Returns `x` with each axis split in two: the tile, and the place in it."""
    window = tuple(params["window_dimensions"])
    tiled = window == tuple(params["window_strides"]) and not np.any(params["padding"])
    if not tiled or math.prod(window) > _LARGEST_WINDOW:
        return None
    counts = [size // width for size, width in zip(x.shape, window, strict=True)]
    x = lax.slice(x, [0] * x.ndim, np.multiply(counts, window).tolist())
    return x.reshape([n for pair in zip(counts, window, strict=True) for n in pair])


def _members(tiles: jax.Array) -> Arrays:
    """Lists each place of the window, for all tiles, in row-major order."""
    return [
        tiles[tuple(part for i in place for part in (slice(None), i))]
        for place in np.ndindex(tiles.shape[1::2])
    ]


def _maximum(x: jax.Array, **params: Any) -> jax.Array | None:
    dilations = {*params["base_dilation"], *params["window_dilation"]}
    if dilations != {1} or (tiles := _tiles(x, params)) is None:
        return None
    return functools.reduce(lax.max, _members(tiles))


def _gradient(
    store: Callable[[jax.Array], jax.Array], g: jax.Array, x: jax.Array, **params: Any
) -> jax.Array | None:
    """All of the gradient goes to the first maximum, with XLA's own comparisons."""
    if params["select_prim"] is not lax.ge_p or (tiles := _tiles(x, params)) is None:
        return None
    best, *others = _members(tiles)
    winner = jnp.zeros(best.shape, np.int32)
    for place, other in enumerate(others, 1):
        stays = best >= other
        best = jnp.where(stays, best, other)
        winner = jnp.where(stays, winner, np.int32(place))
    # On a CPU, XLA would repeat all of this, unvectorised, in each use of the result.
    winner, g = store(winner), store(g)
    inner = tuple(range(1, tiles.ndim, 2))
    places = np.arange(len(others) + 1, dtype=np.int32).reshape(tiles.shape[1::2])
    outer = tuple(i - 1 for i in inner)
    chosen = jnp.expand_dims(winner, inner) == np.expand_dims(places, outer)
    covered = np.multiply(tiles.shape[::2], tiles.shape[1::2]).tolist()
    zero = jnp.zeros((), g.dtype)
    spread = jnp.where(chosen, jnp.expand_dims(g, inner), zero)
    spread = store(spread).reshape(covered)
    rest = [(0, n - c, 0) for n, c in zip(x.shape, covered, strict=True)]
    return lax.pad(spread, zero, rest)


def _rewrite(store: Callable[[jax.Array], jax.Array]) -> Rewrite:
    gradient = functools.partial(_gradient, store)
    rules = {"reduce_window_max": _maximum, "select_and_scatter_add": gradient}
    return Rewrite("tiled_pools", rules)  # type: ignore[arg-type]


FOR_CPU, FOR_ACCELERATOR = _rewrite(laid_out), _rewrite(lambda x: x)
