"""Converts between the values in messages and flat values.

In a message, arrays are sent as *runs*: neighbours of one shape are stacked.

* A tensor is an array.
* A table is `{"length", "columns"}`. It holds rows of data, with one column for each
  tensor of a row. A column is a list of runs.
* A sequence is `{"table", "batch", "picks"}`. The table may be the key of a stored one.
  The other two say how rows become elements: `batch` is a size and whether to drop a
  short batch, and `picks` are runs with one array of row numbers for each element.
* A value at the clients is `{"clients"}`: runs of tensors, or a list of sequences.
* `{"held"}` is the number of a sequence, or of one for each client, that the bridge
  has yet to read. If only the user's TensorFlow uses it, it never crosses the pipe.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_xla._src.runtime.client_data.pending import Pending
from tff_xla._src.runtime.client_data.per_client import HostData, PerClient, PlanValue
from tff_xla._src.values import sequences, structures
from tff_xla._src.worker import wire

Picks = Sequence[np.ndarray | slice]  # For each element, its rows.


class Decoder:
    """Holds the tables that the bridge has told it to store."""

    def __init__(self, read: Callable[[int, fl.Type, int | None], PlanValue]) -> None:
        self._read = read  # Asks the bridge for what it holds under a number.
        self._tables: dict[str, wire.Message] = {}

    @contextlib.contextmanager
    def updated(self, message: wire.Message) -> Iterator[None]:
        """Stores a message's tables, and drops those it names once it is decoded."""
        self._tables |= message["store"]
        try:
            yield
        finally:
            for key in message["drop"]:
                del self._tables[key]

    def decode(
        self, values: list[wire.Value], types: Sequence[fl.Type], count: int | None
    ) -> list[PlanValue]:
        """Returns the flat values that `values` stand for, with `count` clients."""
        pairs = zip(values, types, strict=True)
        flat_values = [self._decode(x, t, count) for x, t in pairs]
        for value in flat_values:
            if isinstance(value, PerClient) and len(value) != count:
                raise ValueError(f"A message has {len(value)} clients, not {count}.")
        return flat_values

    def _decode(self, value: wire.Value, type_spec: fl.Type, count: int | None) -> Any:
        if isinstance(value, np.ndarray):
            return _checked([value], type_spec)[0]
        if "held" in value:
            read = functools.partial(self._read, value["held"], type_spec, count)
            return Pending(value["held"], functools.cache(read))
        if "clients" not in value:
            return self._sequences([value], type_spec).member(0)
        if isinstance(type_spec, fl.SequenceType):
            return self._sequences(value["clients"], type_spec)
        members = _checked(wire.from_runs(value["clients"]), type_spec)
        return HostData(type_spec, [members], None)

    def _sequences(self, values: list[wire.Message], type_spec: fl.Type) -> HostData:
        types = structures.flat_types(type_spec.element)
        parts: list[list[np.ndarray]] = [[] for _ in types]
        lengths = []
        for value in values:
            table = value["table"]
            table = self._tables[table] if isinstance(table, str) else table
            length, columns = table["length"], table["columns"]
            if any(sum(map(len, runs)) != length for runs in columns):
                raise ValueError("A message has a table of the wrong length.")
            picks = _picks(value, length)
            lengths.append(length if picks is None else len(picks))
            for part, runs in zip(parts, columns, strict=True):
                part += _select(runs, picks)
        parts = list(map(_checked, parts, types))
        return HostData(type_spec, parts, np.array(lengths, np.int32))


def _checked(arrays: list[np.ndarray], type_spec: fl.Type) -> list[np.ndarray]:
    for dtype in {array.dtype for array in arrays} - {structures.dtype_of(type_spec)}:
        raise ValueError(f"A message has an array of {dtype} for a {type_spec}.")
    return arrays


def _picks(sequence: wire.Message, length: int) -> Picks | None:
    """Lists the rows of each element, or returns `None` if each row is an element."""
    if sequence["picks"] is not None:
        return wire.from_runs(sequence["picks"])
    if sequence["batch"] is None:
        return None
    size, drop_short = sequence["batch"]
    if size < 1:
        raise ValueError(f"A message has batches of {size}.")
    end = length - length % size if drop_short else length
    return [slice(start, start + size) for start in range(0, end, size)]


def _select(runs: list[np.ndarray], picks: Picks | None) -> list[np.ndarray]:
    if picks is None:
        return wire.from_runs(runs)
    if len(runs) == 1:
        return [runs[0][pick, ...] for pick in picks]
    rows = wire.from_runs(runs)
    numbers = np.arange(len(rows))
    return [_gather(rows, numbers[pick]) for pick in picks]


def _gather(rows: list[np.ndarray], index: np.ndarray) -> np.ndarray:
    if index.ndim == 0:
        return rows[index]
    arrays = [_gather(rows, inner) for inner in index]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise ValueError(
            f"Cannot batch tensors with different shapes: {sorted(shapes)}. "
            "Use `padded_batch`."
        )
    return np.stack(arrays)


def encode(value: PlanValue | Pending, type_spec: fl.Type) -> wire.Value:
    """Returns a flat value as it is in a message. A sequence is sent as its table."""
    if isinstance(value, Pending):
        return {"held": value.number}
    if isinstance(value, PerClient):
        members = map(value.member, range(len(value)))
        if isinstance(type_spec, fl.TensorType):
            return {"clients": _to_runs(members, type_spec)}
        return {"clients": [encode(member, type_spec) for member in members]}
    if not isinstance(value, sequences.Listed):
        return np.asarray(value, structures.dtype_of(type_spec))
    types, rows = structures.flat_types(type_spec.element), value.elements
    if not all(isinstance(t, fl.TensorType) for t in types):
        raise NotImplementedError("A sequence of sequences cannot leave the worker.")
    columns = [_to_runs((row[i] for row in rows), t) for i, t in enumerate(types)]
    return {"length": len(rows), "columns": columns}


def _to_runs(tensors: Iterable[object], type_spec: fl.TensorType) -> list[np.ndarray]:
    return wire.to_runs(np.asarray(x, structures.dtype_of(type_spec)) for x in tensors)
