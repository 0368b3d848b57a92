"""Puts sequences into messages, and knows which tables the worker holds."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tff_xla_bridge._src import caches, elements, waiting, wire
from tff_xla_bridge._src.data import reading, tables


@dataclasses.dataclass(frozen=True, eq=False)
class Parcel:
    """A sequence that has yet to be read."""

    source: Any  # A `tf.data.Dataset`, a serialised one, or a `Table`.
    element: elements.Element

    def name(self, key: str) -> str:
        """The same rows have their columns in another order under another type."""
        return f"{key}{self.element.layout}"


@dataclasses.dataclass(frozen=True)
class Shipment:
    """Atoms whose parcels have been read."""

    atoms: list[Any]
    readings: dict[Parcel, reading.Reading]

    @property
    def redraws(self) -> bool:
        return any(r.redraws for r in self.readings.values())


class Shipper:
    """Decides what one worker stores and drops, so that it never needs to be asked."""

    def __init__(self, cache_bytes: int) -> None:
        self._reader = reading.Reader(cache_bytes)
        self._lengths = caches.Recent[int](cache_bytes)

    def read(
        self, atoms: list[Any], patience: waiting.Patience, threads: int
    ) -> Shipment:
        """Reads the parcels among `atoms`, in parallel."""
        members = (x["clients"] if isinstance(x, dict) else [x] for x in atoms)
        parcels = [x for group in members for x in group if isinstance(x, Parcel)]
        readings = {p: found for p in parcels if (found := self._at_hand(p))}
        rest = [parcel for parcel in parcels if parcel not in readings]

        def read(parcel: Parcel) -> reading.Reading:
            held = functools.partial(self._held, parcel)
            return self._reader.read(
                parcel.source, parcel.element.specs, held, patience
            )

        readings.update(zip(rest, patience.map(read, rest, threads)))
        return Shipment(atoms, readings)

    def _held(self, parcel: Parcel, key: str) -> int | None:
        return self._lengths.get(parcel.name(key))

    def _at_hand(self, parcel: Parcel) -> reading.Reading | None:
        if isinstance(parcel.source, tables.Table):
            return reading.Reading(None, parcel.source)
        if isinstance(parcel.source, tf.data.Dataset):
            held = functools.partial(self._held, parcel)
            return self._reader.recall(parcel.source, held)
        return None

    def commit(self, shipment: Shipment) -> wire.Message:
        """Returns the fields of a message, which the worker must then get."""
        store: dict[str, wire.Message] = {}
        drop: list[str] = []

        def encode(atom: Any) -> Any:
            if isinstance(atom, dict):
                return {"clients": list(map(encode, atom["clients"]))}
            if not isinstance(atom, Parcel):
                return atom
            found = shipment.readings[atom]
            name: Any = found.key and atom.name(found.key)
            if found.table is not None:
                columns = atom.element.in_field_order(found.table.columns)
                table = {"length": found.table.length, "columns": columns}
                if name is None:
                    name = table
                elif name not in store:
                    store[name] = table
                    drop.extend(
                        self._lengths.put(name, found.table.length, found.table.nbytes)
                    )
            return {"table": name, "batch": found.batch, "picks": found.picks}

        return {
            "atoms": list(map(encode, shipment.atoms)),
            "store": store,
            "drop": drop,
        }
