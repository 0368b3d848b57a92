"""Tensors of strings, which are NumPy arrays of `bytes` objects."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures
from tff_xla._src.tensorflow.graph import graphs
from tff_xla._src.tensorflow.values import tensors


def vector(items: Iterable[Any], dtype: Any = object) -> np.ndarray:
    """Returns the items as a vector, of strings by default."""
    return np.fromiter(items, dtype)


def each(
    fn: Callable[..., Any], *arrays: np.ndarray, dtype: Any = object
) -> np.ndarray:
    """Applies `fn` to the elements of the arrays, which are broadcast together."""
    spread = np.broadcast_arrays(*arrays)
    return vector(map(fn, *(x.flat for x in spread)), dtype).reshape(spread[0].shape)


def character_starts(text: bytes) -> list[int]:
    """Returns the offsets at which the characters of UTF-8 text start."""
    return [i for i, byte in enumerate(text) if byte & 0xC0 != 0x80]


def sparse(rows: list[list[Any]], dtype: Any = object) -> tuple[np.ndarray, ...]:
    """Returns the indices, values and shape of a matrix with these uneven rows."""
    indices = [(i, j) for i, row in enumerate(rows) for j in range(len(row))]
    return (
        np.array(indices, np.int64).reshape(-1, 2),
        vector((x for row in rows for x in row), dtype),
        np.array([len(rows), max(map(len, rows), default=0)], np.int64),
    )


def row_splits(lengths: Iterable[Any], dtype: Any) -> np.ndarray:
    """Returns the offsets at which rows of these lengths start, and the last ends."""
    return np.cumsum([0, *lengths], dtype=dtype)


def moves_strings(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Runs `rule` at once on a code for each string; zero is the empty string."""

    @functools.wraps(rule)
    def wrapped(node: graphs.Node, *inputs: Any) -> Any:
        if not any(map(structures.is_text, inputs)):
            return rule(node, *inputs)
        table, arrays = [b""], []
        for x in inputs:
            if structures.is_text(x):
                arrays.append(len(table) + np.arange(x.size).reshape(x.shape))
                table.extend(x.flat)
            else:
                arrays.append(tensors.static(x, "where strings go"))
        with jax.core.eval_context():
            codes = np.asarray(rule(node, *map(jnp.asarray, arrays)))
        return np.array(table, object)[codes.ravel()].reshape(codes.shape)

    return wrapped
