"""Puts flat values into messages, and tells the worker which tables to store."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import Union

from tff_xla_bridge._src import caches, wire
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data.reading import Reader, Reading
from tff_xla_bridge._src.data.sequences import UnreadSequence

# As in a message, except that each sequence, also a client's, has yet to be read.
FlatValue = Union[wire.Value, UnreadSequence]


@dataclasses.dataclass(frozen=True)
class Payload:
    """A sequence, or one for each client, that has been read."""

    value: FlatValue
    readings: dict[UnreadSequence, Reading]


class Held:
    """The sequences of one call, which the worker knows by number."""

    def __init__(self) -> None:
        self.values: list[FlatValue] = []

    def encode(self, values: list[FlatValue]) -> wire.Message:
        """Returns the fields of a message, which has numbers for the sequences."""
        return {"atoms": list(map(self._encode, values)), "store": {}, "drop": []}

    def _encode(self, value: FlatValue) -> wire.Value:
        if not isinstance(value, UnreadSequence) and not _sequences(value):
            return value
        self.values.append(value)
        return {"held": len(self.values) - 1}

    def decode(self, value: wire.Value) -> FlatValue:
        """Returns what a value from the worker stands for."""
        is_held = isinstance(value, dict) and "held" in value
        return self.values[value["held"]] if is_held else value


def _sequences(value: FlatValue) -> list[UnreadSequence]:
    members = value["clients"] if isinstance(value, dict) else [value]
    return [x for x in members if isinstance(x, UnreadSequence)]


class Encoder:
    """Decides what one worker stores and drops, so that it never needs to be asked.

    There are two steps. `read` may fail or be interrupted, and the worker need not
    know. `encode` records what the worker will hold, so its message must be sent.
    """

    def __init__(self, cache_bytes: int, threads: int) -> None:
        self._stored = caches.LRUCache[int](cache_bytes)  # The length of each table.
        self._reader, self._threads = Reader(self._stored, cache_bytes), threads

    def read(
        self, value: FlatValue, token: CancelToken, check_passes: Callable[[], None]
    ) -> Payload:
        """Reads the sequences of `value`; in parallel, if they need TensorFlow."""
        sequences = _sequences(value)
        readings = {s: found for s in sequences if (found := self._reader.recall(s))}
        rest = [sequence for sequence in sequences if sequence not in readings]
        read = token.map(
            lambda s: self._reader.read(s, token, check_passes), rest, self._threads
        )
        return Payload(value, readings | dict(zip(rest, read)))

    def encode(self, payload: Payload) -> wire.Message:
        """Returns the fields of a message."""
        store: dict[str, wire.Message] = {}
        drop: list[Hashable] = []

        def encode(value: FlatValue) -> wire.Value:
            if isinstance(value, dict):
                return {"clients": list(map(encode, value["clients"]))}
            if not isinstance(value, UnreadSequence):
                return value
            reading = payload.readings[value]
            name, table = reading.name, reading.table
            sequence = {"table": name, "batch": reading.batch, "picks": reading.picks}
            if table is not None:
                columns = value.element.in_field_order(table.columns)
                rows = {"length": table.length, "columns": columns}
                if name is None:
                    return {**sequence, "table": rows}
                if name not in store:
                    store[name] = rows
                    drop.extend(self._stored.put(name, table.length, table.nbytes))
            return sequence

        return {"atoms": [encode(payload.value)], "store": store, "drop": drop}
