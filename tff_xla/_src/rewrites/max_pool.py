"""Max-pooling whose windows tile the input, as slices instead of a windowed loop."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.rewrites import table

_LARGEST_WINDOW = 16


def _tiles(x: Any, window_dimensions: Any, window_strides: Any, padding: Any) -> Any:
    """Returns `x` with each axis split in two: the tile, and the place in it."""
    window = tuple(window_dimensions)
    if (
        window != tuple(window_strides)
        or np.any(padding)
        or math.prod(window) > _LARGEST_WINDOW
    ):
        return None
    counts = [size // width for size, width in zip(x.shape, window, strict=True)]
    x = lax.slice(x, [0] * x.ndim, np.multiply(counts, window).tolist())
    return x.reshape(
        [size for pair in zip(counts, window, strict=True) for size in pair]
    )


def _members(tiles: Any) -> list[Any]:
    """Lists each place of the window, for all tiles, in row-major order."""
    return [
        tiles[tuple(part for i in place for part in (slice(None), i))]
        for place in np.ndindex(tiles.shape[1::2])
    ]


@table.rule("reduce_window_max")
def _maximum(x: Any, *, base_dilation: Any, window_dilation: Any, **window: Any) -> Any:
    if {*base_dilation, *window_dilation} != {1} or (
        tiles := _tiles(x, **window)
    ) is None:
        return None
    return functools.reduce(lax.max, _members(tiles))


@table.rule("select_and_scatter_add")
def _gradient(
    g: Any, x: Any, *, select_prim: Any, store: Any = table.laid_out, **window: Any
) -> Any:
    """All of the gradient goes to the first maximum, with XLA's own comparisons."""
    if select_prim is not lax.ge_p or (tiles := _tiles(x, **window)) is None:
        return None
    best, *others = _members(tiles)
    winner = jnp.zeros(best.shape, np.int32)
    for place, other in enumerate(others, 1):
        stays = best >= other
        best, winner = (
            jnp.where(stays, best, other),
            jnp.where(stays, winner, np.int32(place)),
        )
    # On a CPU, XLA would repeat all of this, unvectorised, in each use of the result.
    winner, g = store(winner), store(g)
    inner = tuple(range(1, tiles.ndim, 2))
    places = np.arange(len(others) + 1, dtype=np.int32).reshape(tiles.shape[1::2])
    chosen = jnp.expand_dims(winner, inner) == np.expand_dims(
        places, tuple(i - 1 for i in inner)
    )
    covered = np.multiply(tiles.shape[::2], tiles.shape[1::2]).tolist()
    zero = jnp.zeros((), g.dtype)
    spread = jnp.where(chosen, jnp.expand_dims(g, inner), zero)
    spread = store(spread).reshape(covered)
    return lax.pad(
        spread, zero, [(0, n - c, 0) for n, c in zip(x.shape, covered, strict=True)]
    )


# A GPU fuses these with their neighbours, which it cannot do with a scatter.
FOR_ACCELERATORS: dict[str, table.Rule] = {
    "reduce_window_max": _maximum,
    "select_and_scatter_add": functools.partial(_gradient, store=lambda x: x),
}
