"""Tensors of strings, which are NumPy arrays of `bytes` objects."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.values import structures


def vector(items: Iterable[object], dtype: DTypeLike = object) -> np.ndarray:
    """Returns the items as a vector, of strings by default."""
    return np.fromiter(items, dtype)


def each(
    fn: Callable[..., object], *arrays: np.ndarray, dtype: DTypeLike = object
) -> np.ndarray:
    """Applies `fn` to the elements of the arrays, which are broadcast together."""
    spread = np.broadcast_arrays(*arrays)
    return vector(map(fn, *(x.flat for x in spread)), dtype).reshape(spread[0].shape)


def sparse(
    rows: Sequence[Sequence[object]], dtype: DTypeLike = object
) -> tuple[np.ndarray, ...]:
    """Returns the indices, values and shape of a matrix with these uneven rows."""
    indices = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
    return (
        np.array(indices, np.int64).reshape(-1, 2),
        vector((x for row in rows for x in row), dtype),
        np.array([len(rows), max(map(len, rows), default=0)], np.int64),
    )


def row_splits(lengths: Iterable[int], dtype: DTypeLike) -> np.ndarray:
    """Returns the offsets at which rows of these lengths start, and the last ends."""
    return np.cumsum([0, *lengths], dtype=dtype)


def moves_strings(rule: Callable[..., jax.Array]) -> Callable[..., Any]:
    """Lets a rule that only rearranges elements take strings too.

    The rule runs at once, on a number in the place of each string. Zero, with which
    rules fill, stands for the empty string.
    """

    @functools.wraps(rule)
    def wrapped(node: Node, *inputs: Array) -> Array:
        if not any(map(structures.is_text, inputs)):
            return rule(node, *inputs)
        table, arrays = [b""], []
        for x in inputs:
            if isinstance(x, np.ndarray) and structures.is_text(x):
                arrays.append(len(table) + np.arange(x.size).reshape(x.shape))
                table.extend(x.flat)
            else:
                arrays.append(tensors.static(x, "where strings go"))
        with jax.core.eval_context():
            codes = np.asarray(rule(node, *map(jnp.asarray, arrays)))
        return np.array(table, object)[codes.ravel()].reshape(codes.shape)

    return wrapped
