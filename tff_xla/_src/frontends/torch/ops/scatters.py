"""Writes at indices that are data. One that is out of range is an error."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.torch.ops import derivatives
from tff_xla._src.frontends.torch.ops.gathers import (
    Indices,
    checked,
    is_mask,
    subscript_of,
)
from tff_xla._src.frontends.torch.ops.operands import (
    Scalar,
    cast,
    is_one,
)
from tff_xla._src.frontends.torch.ops.registry import rule
from tff_xla._src.passes import effects


def _overwritten(x: jax.Array, subscript: tuple[Any, ...], new: jax.Array) -> jax.Array:
    """In PyTorch, all values that are written to one place get its gradient."""
    places = [i for i in subscript if not isinstance(i, slice)]

    def at(y: jax.Array, places: Sequence[jax.Array]) -> Any:
        rest = iter(places)
        return y.at[tuple(i if isinstance(i, slice) else next(rest) for i in subscript)]

    def kept(t: jax.Array, y: jax.Array, *args: Any) -> jax.Array:
        return jnp.where(at(jnp.ones(y.shape, bool), args[-1]).set(False), t, 0)

    return derivatives.define(
        lambda x, new, places: at(x, places).set(new),
        kept,
        lambda t, y, *args: at(jnp.zeros_like(y), args[-1]).add(t),
        None,
    )(x, new, places)


@rule("index_put")
def _index_put(
    x: jax.Array, indices: Indices, new: jax.Array, accumulate: bool
) -> jax.Array:
    new = new.astype(x.dtype)
    given = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        [(axis, mask)] = given
        after = x.ndim - axis - mask.ndim
        picked = new.ndim - after - 1  # The axis of `new` along the picked elements.
        if picked < 0 or is_one(new.shape[picked]):
            if picked >= 0:
                new = jnp.expand_dims(new, range(picked, picked + mask.ndim - 1))
            mask = jnp.expand_dims(mask, range(-after, 0))
            return jnp.where(mask, x + new if accumulate else new, x)
    subscript = subscript_of(x, indices, "index_put")
    return x.at[subscript].add(new) if accumulate else _overwritten(x, subscript, new)


@rule("masked_scatter")
def _masked_scatter(x: jax.Array, mask: jax.Array, source: jax.Array) -> jax.Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    effects.check(
        mask.sum() <= source.size, "PyTorch's `masked_scatter` has too few values."
    )
    if not source.size:
        return x
    places = (jnp.cumsum(mask) - 1).reshape(x.shape)
    return jnp.where(mask, jnp.take(source.ravel(), places, mode="clip"), x)


def _scattered(
    x: jax.Array,
    dim: int,
    index: jax.Array,
    source: Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> jax.Array:
    if not index.size:
        return x
    shape, (x, index) = x.shape, jnp.atleast_1d(x, index)
    source = jnp.asarray(cast(source, x.dtype))
    if source.ndim:
        source = lax.slice(source, [0] * x.ndim, index.shape)
    source = jnp.broadcast_to(source, index.shape)
    places = list(jnp.indices(index.shape, jnp.int32, sparse=True))
    places[dim] = checked(index, x.shape[dim], "scatter")
    if reduce is None:
        return _overwritten(x, tuple(places), source).reshape(shape)
    return _combined(x, tuple(places), source, reduce, include_self).reshape(shape)


rule("scatter", "scatter_reduce")(_scattered)
rule("scatter_add")(functools.partial(_scattered, reduce="sum"))


def _combined(
    x: jax.Array, places: Any, source: jax.Array, reduce: str, include_self: bool
) -> jax.Array:
    counts = jnp.zeros(x.shape, jnp.int32).at[places].add(1)
    own = include_self or counts == 0
    if reduce in ("add", "sum", "mean"):
        total = jnp.where(own, x, jnp.zeros_like(x)).at[places].add(source)
        if reduce != "mean":
            return total
        counts = (counts + own).astype(x.dtype)
        return total // counts if x.dtype.kind in "iu" else total / counts
    if reduce not in ("amax", "amin"):
        raise NotImplementedError(f"A scatter with reduce={reduce!r} is not supported.")

    def extreme(x: jax.Array, source: jax.Array, places: Any) -> jax.Array:
        at = (x if include_self else x.at[places].set(source)).at[places]
        return at.max(source) if reduce == "amax" else at.min(source)

    def ties(y: jax.Array, x: jax.Array, source: jax.Array, places: Any) -> jax.Array:
        """PyTorch counts `x` among them even where it is not included."""
        return (x == y).astype(y.dtype).at[places].add(source == y[places])

    def of_source(t: jax.Array, y: jax.Array, *args: Any) -> jax.Array:
        _, source, places = args
        won = jnp.where(source == y[places], t, 0)
        return jnp.zeros_like(y).at[places].add(won) / ties(y, *args)

    def of_x(t: jax.Array, y: jax.Array, x: jax.Array, *args: Any) -> jax.Array:
        kept = (x == y).at[args[-1]].min(include_self)
        return jnp.where(kept, t, 0) / ties(y, x, *args)

    x, source = map(derivatives.compared, (x, source))
    return derivatives.define(extreme, of_x, of_source, None)(x, source, places)
