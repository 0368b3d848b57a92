"""Counts and picks a client's examples, where no type says how to read its data."""

from collections.abc import Iterable

import jax
import numpy as np

from tff_xla._src.base.types import PyTree


def count(client: PyTree) -> int:
    """Returns the length of a list of examples, or of a tree of columns."""
    columns = jax.tree.leaves(client, is_list)
    return len(columns[0]) if columns else 0


def at(client: PyTree, rows: np.ndarray) -> PyTree:
    """Returns some of the examples that `count` counts."""

    def pick(column: PyTree) -> PyTree:
        if is_list(column):
            return [column[i] for i in rows]
        return (column.iloc if hasattr(column, "iloc") else column)[rows]

    return jax.tree.map(pick, client, is_leaf=is_list)


def are_in_tuples(clients: Iterable[PyTree]) -> bool:
    """Tells whether each client is a tuple of examples, and not a tuple of columns.

    Tuples of columns have one length for all the clients, and hold no scalars.
    """
    lengths, forms, kinds = set(), set(), set()
    for client in clients:
        if type(client) is not tuple:
            return False
        lengths |= {len(client)} - {0}  # An empty client tells nothing.
        members = [jax.tree.leaves(member, is_list) for member in client]
        kinds |= {tuple(map(_kind, leaves)) for leaves in members}
        forms |= {tuple(map(_length, leaves)) for leaves in members}
    if len(lengths) > 1 or any(None in form for form in forms):
        return True
    if len(forms) == 1 and lengths - {1, 2} and len(kinds) == 1:
        raise ValueError(
            "Each client is a tuple of like arrays, which could be its columns or its "
            "examples. Put columns in a dict, or examples in a list."
        )
    return False


def require_unmasked(column: object) -> None:
    """Refuses a masked array, of which a copy would hold the hidden values."""
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        raise ValueError("A column is a masked array. Fill it, or drop those rows.")


def is_list(node: object) -> bool:
    """For `is_leaf` in `jax.tree`: a list is one column, as an array is."""
    return type(node) is list


def _kind(value: PyTree) -> object:
    return getattr(value, "dtype", None), getattr(value, "shape", None)


def _length(value: PyTree) -> int | None:
    return len(value) if is_list(value) or np.ndim(value) else None
