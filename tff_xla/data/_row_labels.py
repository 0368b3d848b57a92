"""Finds the rows that a client holds, from positions or from pandas' index labels."""

from __future__ import annotations

import functools
import itertools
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
    lookups = list(map(_Lookup, indexes))

    def find(client: Hashable, rows: Any) -> np.ndarray:
        if _are_labels(rows):
            return _look_up(client, rows, lookups)
        if isinstance(rows, list) and any(x.could_mean_others(rows) for x in lookups):
            raise ValueError(
                f"The rows of the client {client!r} could be positions, or index "
                "labels of other rows. Pass positions as a NumPy array, or labels as a "
                "`pandas.Index`."
            )
        if hasattr(rows, "iloc") and rows.dtype.kind == "b":
            for index in indexes:
                _require_same_order(index, rows.index)
        try:
            return every[rows,]  # This also reads masks and slices.
        except IndexError as error:
            raise ValueError(
                f"The rows of the client {client!r} are not positions among {count} "
                "examples. Index labels need a `pandas.Index`, and data that have that "
                f"index. {_REMEDY}"
            ) from error

    return {client: find(client, rows) for client, rows in clients.items()}


def grouped(codes: np.ndarray) -> dict[Any, np.ndarray]:
    """Returns the positions at which each value is in `codes`, by sorted value."""
    order = np.argsort(codes, kind="stable")
    ordered = codes[order]
    starts = np.flatnonzero(np.r_[len(order) > 0, ordered[1:] != ordered[:-1]])
    bounds = itertools.pairwise([*starts.tolist(), len(order)])
    rows = [order[start:end] for start, end in bounds]
    return dict(zip(ordered[starts].tolist(), rows, strict=True))


def consecutive(counts: Mapping[Any, int]) -> dict[Any, np.ndarray]:
    """Returns the rows of clients whose examples lie end to end."""
    ends = zip(counts, itertools.accumulate(counts.values()), strict=True)
    return {client: np.arange(end - counts[client], end) for client, end in ends}


def require_one_order(columns: Sequence[object]) -> None:
    """Refuses columns that pandas would pair otherwise than by position."""
    for pair in itertools.combinations(_indexes(columns), 2):
        _require_same_order(*pair)


def _require_same_order(a: pd.Index, b: pd.Index) -> None:
    if len(a) == len(b) and not a.equals(b) and a.isin(b).all():
        row = int(np.argmax(a != b))
        raise ValueError(
            "The columns, ids or masks have the same index labels in different orders: "
            f"row {row}, counting from 0, is {a.tolist()[row]!r} in one and "
            f"{b.tolist()[row]!r} in another. Pair them by label with "
            "`.loc[frame.index]`, or by position with `.to_numpy()`."
        )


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


def _look_up(client: Hashable, labels: Any, lookups: list[_Lookup]) -> np.ndarray:
    import pandas as pd

    if not lookups:
        raise ValueError(
            f"The rows of the client {client!r} are index labels, but the data have no "
            f"index. {_REMEDY} Or pass the frame's own columns."
        )
    if len(lookups) > 1:
        raise ValueError(
            "The clients' rows are index labels, but the columns have different "
            f"indexes. Give them one, or pass positions. {_REMEDY}"
        )
    [lookup] = lookups
    labels = labels if isinstance(labels, pd.Index) else pd.Index(labels)
    if (found := lookup.rows(labels)) is None:
        missing = labels[~labels.isin(lookup.index)].tolist()[0]
        raise ValueError(
            f"The client {client!r} has the label {missing!r}, which is not in the "
            "data's index. Group the frame that the data come from."
        )
    # A label that repeats is clear only if the client holds all of its rows.
    if not lookup.index.is_unique and not lookup.index[found].equals(labels):
        raise ValueError(
            f"The data's index repeats labels, so those of the client {client!r} do "
            f"not tell its rows. {_REMEDY}"
        )
    return found


class _Lookup:
    """Finds labels in an index. pandas would scan all of one that repeats labels."""

    def __init__(self, index: pd.Index) -> None:
        self.index = index

    def rows(self, labels: Any) -> np.ndarray | None:
        """Returns the rows that have these labels, or `None` if one is missing."""
        if self.index.is_unique:
            found = self.index.get_indexer(labels)
            return None if (found < 0).any() else found
        unique, rows = self._by_label
        found = np.unique(unique.get_indexer(labels))
        return (
            None if found[0] < 0 else np.sort(np.concatenate([rows[i] for i in found]))
        )

    def could_mean_others(self, rows: list[Any]) -> bool:
        """Tells whether positions are also the labels of other rows."""
        if not (self.index.dtype.kind == np.asarray(rows).dtype.kind == "i"):
            return False
        found = self.rows(rows)
        return found is not None and set(found) != set(rows)

    @functools.cached_property
    def _by_label(self) -> tuple[pd.Index, dict[int, np.ndarray]]:
        unique = self.index.unique()
        return unique, grouped(unique.get_indexer(self.index))
