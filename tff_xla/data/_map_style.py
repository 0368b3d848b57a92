"""Divides a data set that is read by index, as PyTorch's are, among clients."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import jax
import numpy as np

from tff_xla import Population
from tff_xla._src.base.types import PyTree
from tff_xla._src.values.structures import foreign


def is_dataset(value: object) -> bool:
    """Tells whether `value` has a length, and makes an example for an index."""
    return (
        hasattr(value, "__getitem__")
        and isinstance(value, Sized)
        and jax.tree_util.all_leaves([value])
        and not isinstance(value, Mapping | Sequence | Population)
        and not foreign.is_array(value)
        and not _is_stream(value)
    )


def require_indexed(value: object) -> None:
    """Refuses a `DataLoader` or the like, whose rows a partition cannot name."""
    if _is_stream(value) or hasattr(value, "batch_sampler"):
        raise TypeError(
            f"A {type(value).__name__} is not read by index, so it cannot be divided. "
            "Pass a loader's `dataset`, or a list with a data set for each client to "
            "`tff_xla.Population`."
        )


def _is_stream(value: object) -> bool:
    return any(x.__name__ == "IterableDataset" for x in type(value).__mro__)


class Rows:
    """Some examples of a data set, as tuples and dicts of arrays."""

    def __init__(self, dataset: Any, rows: Iterable[int]) -> None:
        self._dataset, self._rows = dataset, list(map(int, rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> PyTree:
        return _plain(self._dataset[self._rows[index]])


def _plain(example: Any) -> PyTree:
    """A list of numbers is one array. Any other list has fields, as a tuple does."""
    if isinstance(example, Mapping):
        return {name: _plain(x) for name, x in example.items()}
    if hasattr(example, "_fields"):
        return type(example)(*map(_plain, example))
    if isinstance(example, tuple) or (
        isinstance(example, list)
        and any(map(np.ndim, filter(foreign.is_array, example)))
    ):
        return tuple(map(_plain, example))
    return foreign.to_numpy(example)


def partition(clients: Any, data: object) -> Any:
    """Returns a mapping from ids to rows, unless `clients` is a column of ids."""
    clients = list(clients) if isinstance(clients, Iterator) else clients
    if isinstance(clients, list | tuple) and clients and all(map(_are_rows, clients)):
        clients = dict(enumerate(clients))
    if not isinstance(clients, Mapping):
        return clients
    return {client: _rows(client, rows, data) for client, rows in clients.items()}


def _are_rows(value: Any) -> bool:
    """A tuple is an id."""
    is_array = foreign.is_array(value) and np.ndim(value) > 0
    return is_array or isinstance(value, list | range) or _is_subset(value)


def _is_subset(value: object) -> bool:
    return hasattr(value, "dataset") and hasattr(value, "indices")


def _rows(client: Hashable, rows: Any, data: object) -> object:
    if not _is_subset(rows):
        return foreign.without_tensor(rows)
    found, rows = np.asarray(rows.indices, np.intp), rows.dataset
    while rows is not data:
        if not _is_subset(rows):
            raise ValueError(
                f"The client {client!r} is a `Subset` of another data set. If its rows "
                "mean the same in this one, pass its `indices`."
            )
        found, rows = np.asarray(rows.indices, np.intp)[found], rows.dataset
    return found
