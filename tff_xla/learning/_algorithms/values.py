"""Numbers that go into a round as data: hyperparameters, and each client's own."""

import inspect
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from tff_xla.learning._algorithms import graphs
from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import PyTree

# For each name: one number for all, or a mapping from each client's id to its own.
# That may be a mapping from its neighbours' ids to numbers, which makes it a graph.
Given = Mapping[str, ArrayLike | Mapping[Any, Any]] | None


class Values:
    """A copy of the `values` of an algorithm."""

    def __init__(self, given: Given, degrees: Mapping[str, int] = {}) -> None:
        """`degrees` has the neighbours that some graphs must have room for."""
        self.common: dict[str, np.ndarray] = {}
        self._own: dict[str, tuple[dict[Hashable, int], np.ndarray]] = {}
        self._neighbours: dict[str, np.ndarray] = {}  # `_own` has their weights.
        for name, value in dict(given or {}).items():
            if not isinstance(name, str) or name == "round":
                raise ValueError(f"A value cannot have the name {name!r}.")
            if hasattr(value, "items"):  # Also a pandas `Series`.
                own = {client_ids.plain(k): x for k, x in value.items()}
                rows = {client: row for row, client in enumerate(own)}
                column: Any = list(own.values())
                if any(isinstance(x, Mapping) for x in column):
                    self._neighbours[name], column = graphs.neighbours(
                        name, own, degrees.get(name)
                    )
                self._own[name] = rows, _array(name, column)
            else:
                self.common[name] = _array(name, value)

    def changed(self, new: Mapping[str, ArrayLike]) -> "Values":
        """Returns a copy with other hyperparameters of the same types."""
        result = Values(self.common)
        result._own, result._neighbours = self._own, self._neighbours
        for name, value in new.items():
            if (old := self.common.get(name)) is None:
                raise ValueError(
                    f"The process has no hyperparameter {name!r}, only "
                    f"{[*self.common]}. Make it with `values={{{name!r}: ...}}`."
                )
            array = result.common[name] = np.array(value, old.dtype)
            if array.shape != old.shape or not (
                old.dtype.kind == "f" or np.all(array == value)
            ):
                raise ValueError(
                    f"The value {name!r} is {old.dtype}{[*old.shape]}, which cannot "
                    f"hold {value!r}. For fractions, give it as a float in `values`."
                )
        return result

    def require_count(self, name: str) -> None:
        """Refuses a value that is not a whole number from 0 on, for every client."""
        array = self._own[name][1] if name in self._own else self.common[name]
        if (odd := ~((array >= 0) & (array % 1 == 0))).any():
            raise ValueError(
                f"The value {name!r} counts epochs or steps, so it must be a whole "
                f"number from 0 on, got {array[odd].flat[0]:.6g}."
            )

    def settings(self) -> dict[str, object]:
        """Returns what a checkpoint must share with these, to be resumed."""
        found = {f"values[{k}]": x.tolist() for k, x in self.common.items()}
        for name, (rows, column) in self._own.items():
            tags = client_ids.tags(list(rows))  # A sum does not depend on their order.
            pairs = zip(tags, np.asarray(column, np.float32), strict=True)
            if name in self._neighbours:
                edges = np.concatenate([tags[:, None], tags[self._neighbours[name]]], 1)
                pairs = zip(edges, np.asarray(column, np.float32), strict=True)
            found[f"checksum of values[{name}]"] = sum(
                zlib.crc32(tag.tobytes() + x.tobytes()) for tag, x in pairs
            )
        return found

    def in_round(self, new: Given) -> "Values":
        """Returns a copy in which a schedule's values replace the clients' own."""
        result = Values(new, {k: x.shape[1] for k, x in self._neighbours.items()})
        if odd := [*result.common, *result._own.keys() - self._own.keys()]:
            raise ValueError(
                f"`schedule` gave the value {odd[0]!r}. It must be a mapping from ids, "
                "both there and in `values`, where one id is enough to show its type."
            )
        result.common, result._own = self.common, self._own | result._own
        kept = {k: x for k, x in self._neighbours.items() if k not in (new or {})}
        result._neighbours |= kept
        return result

    def example(self) -> dict[str, PyTree]:
        """Returns the like of one client's own values."""
        return jax.tree.map(lambda x: np.zeros(x.shape[1:], x.dtype), self.stacked([]))

    def stacked(self, ids: Sequence[Hashable]) -> dict[str, PyTree]:
        """Returns the own values of some clients, with a row for each."""
        stacks: dict[str, PyTree] = {}
        for name, (rows, column) in self._own.items():
            try:
                cohort = np.array([rows[i] for i in client_ids.listed(ids)], int)
            except KeyError as error:
                raise ValueError(f"The value {name!r} has no client {error}.") from None
            stacks[name] = column[cohort]
            if name in self._neighbours:
                others = self._neighbours[name][cohort]
                stacks[name] = graphs.within(cohort, others, stacks[name])
        return stacks


def _array(name: str, value: object) -> np.ndarray:
    array = np.array(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"The value {name!r} must be numbers, or a mapping from ids to numbers."
        )
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.dtype.kind in "iu" and (narrow != array).any():
        raise ValueError(
            f"The value {name!r} does not fit {narrow.dtype}. Give it as a float."
        )
    return narrow


def look_up(setting: Any, values: Mapping[str, Any]) -> Any:
    """Returns the value that a string names, and any other setting as it is."""
    if not isinstance(setting, str):
        return setting
    if setting not in values:
        raise ValueError(f"There is no value {setting!r}; `values` has {[*values]}.")
    return values[setting]


def named_by(fn: Callable[..., object], values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values for which a function has a parameter."""
    return {k: values[k] for k in inspect.signature(fn).parameters if k in values}
