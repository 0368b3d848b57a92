"""Finds the rows that a client holds, from positions or from pandas' index labels."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:  # It is slow to import, and users of Polars may not have it.
    import pandas as pd

_REMEDY = "Pass positions in NumPy arrays, as `groupby(...).indices` gives them."


def positions(
    clients: Mapping[Hashable, object], columns: Sequence[object], count: int
) -> dict[Hashable, np.ndarray]:
    """Returns the positions of each client's rows, among the `count` of `columns`."""
    indexes, every = _indexes(columns), np.arange(count)
    ambiguities: set[str] = set()

    def find(client: Hashable, rows: Any) -> np.ndarray:
        if _are_labels(rows):
            if indexes:
                return _look_up(client, rows, indexes)
            if np.asarray(rows).dtype.kind not in "iu" or np.min(rows) < 0:
                raise IndexError
            ambiguities.add(
                "The clients' rows are index labels, but the data have no index. They "
                "are the right rows only if their frame had the index 0, 1, 2 and so "
                "on, in the order of the data. Pass the frame's own columns, or "
                "positions, as `groupby(...).indices` gives them."
            )
        elif isinstance(rows, list) and any(_could_be_labels(rows, i) for i in indexes):
            ambiguities.add(
                "Lists of integers are read as positions, but these are also index "
                "labels of other rows. Pass labels as a `pandas.Index`, and positions "
                "as a NumPy array."
            )
        return every[rows,]  # This also reads masks and slices.

    found = {}
    for client, rows in clients.items():
        try:
            found[client] = find(client, rows)
        except _NoSuchRowsError:
            raise
        except IndexError as error:
            raise _NoSuchRowsError(
                f"The rows of the client {client!r} are not positions among {count} "
                "examples. Index labels need a `pandas.Index`, and data that have that "
                f"index. {_REMEDY}"
            ) from error
    for message in ambiguities:
        warnings.warn(message, stacklevel=3)
    return found


def warn_if_reordered(columns: Sequence[object]) -> None:
    """Warns of columns that pandas would pair otherwise than by position."""
    indexes = _indexes(columns)
    if any(
        len(a) == len(b) and a.isin(b).all()
        for i, a in enumerate(indexes)
        for b in indexes[:i]
    ):
        warnings.warn(
            "Columns, ids and masks are paired by position, but these have the same "
            "index labels in different orders. Align them with `.loc[frame.index]`, "
            "or drop an index with `.to_numpy()`.",
            stacklevel=3,
        )


class _NoSuchRowsError(ValueError, IndexError):
    """Rows that the data do not have."""


def _indexes(columns: Sequence[Any]) -> list[pd.Index]:
    """Lists the different indexes of those columns that have one."""
    found: list[pd.Index] = []
    for column in columns:
        if hasattr(column, "iloc") and not any(map(column.index.equals, found)):
            found.append(column.index)
    return found


def _are_labels(rows: Any) -> bool:
    if not np.iterable(rows) or not isinstance(rows, Sized) or not len(rows):
        return False
    if hasattr(rows, "get_indexer"):  # A `pandas.Index`.
        return np.asarray(rows).dtype != bool
    return np.asarray(rows).dtype.kind in "OSUMm"


def _could_be_labels(rows: list[object], index: pd.Index) -> bool:
    if not (index.dtype.kind == np.asarray(rows).dtype.kind == "i"):
        return False
    found = index.get_indexer_for(rows)
    return bool((found >= 0).all()) and set(found) != set(rows)


def _look_up(client: Hashable, labels: pd.Index, indexes: list[pd.Index]) -> np.ndarray:
    import pandas as pd

    index, *others = indexes
    if others:
        raise ValueError(
            "The clients' rows are index labels, but the columns have different "
            f"indexes. Give them one, or pass positions. {_REMEDY}"
        )
    labels = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    found = index.get_indexer_for(labels if index.is_unique else labels.unique())
    if (found < 0).any():
        missing = labels[~labels.isin(index)].tolist()[0]
        raise _NoSuchRowsError(
            f"The client {client!r} has the label {missing!r}, which is not in the "
            "data's index. Group the frame that the data come from."
        )
    if index.is_unique:
        return found
    # A label that repeats is clear only if the client holds all of its rows.
    if not index[found := np.sort(found)].equals(labels):
        raise ValueError(
            f"The data's index repeats labels, so those of the client {client!r} do "
            f"not tell its rows. {_REMEDY}"
        )
    return found
