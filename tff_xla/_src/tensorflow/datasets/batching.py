"""Batches of a compiled sequence."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src import effects, padding
from tff_xla._src.sequences import Indexed
from tff_xla._src.tensorflow.datasets import compiled
from tff_xla._src.tensorflow.values import tensors, varying_dims


def batch(source: Indexed, size: int, drop_remainder: bool) -> Indexed:
    """Stacks of `size` elements."""
    if not drop_remainder:
        if isinstance(source.capacity, int):  # A huge size means the whole dataset.
            size = min(size, max(source.capacity, 1))
        return source.batch(size)

    def full(x: padding.Padded) -> Any:
        return varying_dims.wrap(x.data, x.sizes, (None, *x.dims[1:]))

    batches = source.batch(size)
    capacity = None if source.capacity is None else source.capacity // size
    return Indexed(
        source.length // size,
        capacity,
        lambda i: jax.tree.map(full, batches.element(i), is_leaf=padding.is_padded),
    )


def padded_batch(
    source: Indexed,
    batcher: Callable[[Indexed], Indexed],
    shapes: Sequence[Sequence[int]],
    fillers: Sequence[Any],
) -> Indexed:
    """Batches of elements filled up to `shapes`, where -1 is the batch's largest."""
    rename = varying_dims.renamer()
    layouts = [
        [dim if n < 0 else None for dim, n in zip(dims, shape, strict=True)]
        for (_, _, dims), shape in zip(
            map(varying_dims.unwrap, compiled.types(source)), shapes, strict=True
        )
    ]

    def fill(x: Any, shape: Sequence[int], filler: Any) -> Any:
        data, sizes, _ = varying_dims.unwrap(x)
        sizes = [jnp.asarray(size, np.int32) for size in sizes]
        filler = tensors.to_jax(filler)
        for axis, (size, wanted) in enumerate(zip(sizes, shape, strict=True)):
            if wanted >= 0:
                effects.check(size <= wanted, "An element exceeds its padded shape.")
            inside = lax.broadcasted_iota(np.int32, data.shape, axis) < size
            data = jnp.where(inside, data, filler)
        room = [old if n < 0 else n for n, old in zip(shape, data.shape, strict=True)]
        return varying_dims.fit(data, room, filler), sizes

    def crop(filled: Any, layout: list[Any]) -> Any:
        data, sizes, dims = varying_dims.unwrap(filled[0])
        largest = [jnp.max(varying_dims.unwrap(size)[0]) for size in filled[1]]
        return rename(varying_dims.wrap(data, [sizes[0], *largest], [dims[0], *layout]))

    batches = batcher(source.restructure(lambda x: list(map(fill, x, shapes, fillers))))
    return batches.restructure(lambda x: tuple(map(crop, x, layouts)))
