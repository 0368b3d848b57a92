"""Turns the values in messages into atoms, and back.

* A tensor is an array.
* A table is `{"length", "columns"}`: for each tensor of an element, its runs.
* A sequence is `{"table", "batch", "picks"}`. The table may be the key of a stored
  one. `batch` is a size and whether to drop a short batch; `picks` are runs of
  indices, one array of them for each element.
* A value at the clients is `{"clients"}`: runs of tensors, or a list of sequences.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_xla._src import sequences, structures
from tff_xla._src.client_data import per_client
from tff_xla._src.worker import wire


class Decoder:
    """Holds the tables that the bridge has told it to store."""

    def __init__(self) -> None:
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
        self, values: list[Any], types: Sequence[fl.Type], count: int | None
    ) -> list[Any]:
        """Returns the atoms that `values` stand for, with `count` clients."""
        flat_values = [
            self._flat_value(x, type_spec)
            for x, type_spec in zip(values, types, strict=True)
        ]
        for value in flat_values:
            if isinstance(value, per_client.PerClient) and len(value) != count:
                raise ValueError(f"A message has {len(value)} clients, not {count}.")
        return flat_values

    def _flat_value(self, value: Any, type_spec: fl.Type) -> Any:
        if isinstance(value, np.ndarray):
            return _checked([value], type_spec)[0]
        if "clients" not in value:
            return self._sequences([value], type_spec).member(0)
        if isinstance(type_spec, fl.SequenceType):
            return self._sequences(value["clients"], type_spec)
        members = _checked(wire.from_runs(value["clients"]), type_spec)
        return per_client.HostData(type_spec, [members], None)

    def _sequences(
        self, values: list[wire.Message], type_spec: fl.Type
    ) -> per_client.HostData:
        types = structures.flat_types(type_spec.element)
        parts: list[list[np.ndarray]] = [[] for _ in types]
        lengths = []
        for value in values:
            table = value["table"]
            table = self._tables[table] if isinstance(table, str) else table
            if any(sum(map(len, runs)) != table["length"] for runs in table["columns"]):
                raise ValueError(
                    "A message has a table of another length than it says."
                )
            picks = _picks(value, table["length"])
            lengths.append(table["length"] if picks is None else len(picks))
            for part, runs in zip(parts, table["columns"], strict=True):
                part += _select(runs, picks)
        parts = list(map(_checked, parts, types))
        return per_client.HostData(type_spec, parts, np.array(lengths, np.int32))


def _checked(arrays: list[np.ndarray], type_spec: fl.Type) -> list[np.ndarray]:
    for dtype in {array.dtype for array in arrays} - {structures.dtype_of(type_spec)}:
        raise ValueError(f"A message has an array of {dtype} for a {type_spec}.")
    return arrays


def _picks(sequence: wire.Message, length: int) -> list[Any] | None:
    """Lists the rows of each element, or `None` if each row is one."""
    if sequence["picks"] is not None:
        return wire.from_runs(sequence["picks"])
    if sequence["batch"] is None:
        return None
    size, drop_short = sequence["batch"]
    if size < 1:
        raise ValueError(f"A message has batches of {size}.")
    end = length - length % size if drop_short else length
    return [slice(start, start + size) for start in range(0, end, size)]


def _select(runs: list[np.ndarray], picks: list[Any] | None) -> list[np.ndarray]:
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


def encode(value: Any, type_spec: fl.Type) -> Any:
    """Returns the value that stands for an atom. A sequence is sent as its table."""
    if isinstance(value, per_client.PerClient):
        members = [
            encode(member, type_spec)
            for member in per_client.members(value, len(value))
        ]
        is_tensor = isinstance(type_spec, fl.TensorType)
        return {"clients": wire.to_runs(members) if is_tensor else members}
    if not isinstance(value, sequences.Listed):
        return np.asarray(value, structures.dtype_of(type_spec))
    parts = structures.flat_types(type_spec.element)
    if not all(isinstance(part, fl.TensorType) for part in parts):
        raise NotImplementedError("A sequence of sequences cannot leave the worker.")
    columns = [
        wire.to_runs(encode(element[i], part) for element in value.elements)
        for i, part in enumerate(parts)
    ]
    return {"length": len(value.elements), "columns": columns}
