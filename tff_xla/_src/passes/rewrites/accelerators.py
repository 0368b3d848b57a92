"""The rewrites for a GPU or a TPU, which fuses these forms but not a scatter."""

import functools
from typing import Any

import jax

from tff_xla._src.passes.rewrites import max_pool, scatters, table


def _scatter_add(
    x: jax.Array, indices: jax.Array, updates: jax.Array, **params: Any
) -> jax.Array | None:
    if indices.ndim == 1:  # Under `vmap`, the update of a window is a scatter again.
        return None
    return scatters.scatter_add(x, indices, updates, **params)


RULES: dict[str, table.Rule] = {
    "reduce_window_max": max_pool.maximum,
    "select_and_scatter_add": functools.partial(max_pool.gradient, store=lambda x: x),
    "scatter-add": _scatter_add,
}
on_accelerator = functools.partial(table.evaluate, rules=RULES)
