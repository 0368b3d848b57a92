"""Clients that a function loads, each only on the host that runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import sequences, structures
from tff_xla._src.client_data import bulk_convert, per_client
from tff_xla._src.devices import multihost


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A cohort to load, and the type of its members."""

    load: Callable[[Any], Any]
    ids: Sequence[Any]
    type_spec: fl.Type

    def read(self, positions: Sequence[int]) -> list[per_client.HostData]:
        """Loads some of the cohort, and returns its atoms."""
        ids = [self.ids[position] for position in positions]
        with structures.inside("population"):
            members = list(map(self.load, ids))
            return bulk_convert.split(
                members, self.type_spec, lambda i: f", the client {ids[i]!r}"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class LazyData(per_client.PerClient):
    """One atom of a `Source`."""

    source: Source
    index: int

    def __len__(self) -> int:
        return len(self.source.ids)

    def member(self, client: int) -> Any:
        return self.source.read([client])[self.index].member(0)

    def select(self, clients: np.ndarray) -> "LazyData":
        ids = [self.source.ids[client] for client in clients]
        return LazyData(dataclasses.replace(self.source, ids=ids), self.index)


def loaded(values: Sequence[Any], mesh: jax.sharding.Mesh) -> list[Any]:
    """Loads this host's share. Other hosts' clients have only their shapes."""
    read = functools.cache(lambda source: _read_share(source, mesh))
    return [read(x.source)[x.index] if isinstance(x, LazyData) else x for x in values]


def _read_share(source: Source, mesh: jax.sharding.Mesh) -> list[per_client.HostData]:
    if not mesh.is_multi_process:
        return source.read(range(len(source.ids)))
    shares, here = multihost.shares(mesh, len(source.ids)), jax.process_index()
    subject = f"load the cohort {multihost.fingerprint(repr(source.ids).encode())}"
    try:
        own = {i: source.read(s[0]) for i, s in enumerate(shares) if here in s[2]}
    except Exception as error:  # The others must not wait for this host.
        multihost.exchange(mesh, subject, f"{type(error).__name__}: {error}")
        raise
    outline = {i: list(map(_outline, values)) for i, values in own.items()}
    messages = multihost.exchange(mesh, subject, outline)
    for process, message in messages.items():
        if isinstance(message, str):
            raise RuntimeError(f"Host {process} could not load its clients: {message}")
    specs = structures.flat_types(source.type_spec)
    pieces = [
        own[i]
        if i in own
        else list(map(_stand_in, specs, messages[min(processes)][str(i)]))
        for i, (_, _, processes) in enumerate(shares)
    ]
    return list(map(_joined, zip(*pieces, strict=True)))


def _outline(value: per_client.HostData) -> Any:
    shapes = [[getattr(array, "shape", None) for array in part] for part in value.parts]
    return shapes, None if value.lengths is None else value.lengths.tolist()


def _stand_in(type_spec: fl.Type, outline: Any) -> per_client.HostData:
    """Returns another host's atom with arrays that take no memory."""
    shapes, lengths = outline

    @functools.cache
    def blank(part: fl.Type, *shape: int) -> Any:
        if isinstance(part, fl.SequenceType):
            return sequences.Listed([])
        return np.broadcast_to(np.zeros((), structures.dtype_of(part)), shape)

    types = structures.flat_types(getattr(type_spec, "element", type_spec))
    parts = [
        [blank(t, *(s or ())) for s in own]
        for t, own in zip(types, shapes, strict=True)
    ]
    return per_client.HostData(
        type_spec, parts, None if lengths is None else np.array(lengths, np.int32)
    )


def _joined(pieces: Sequence[Any]) -> per_client.HostData:
    columns = zip(*(piece.parts for piece in pieces), strict=True)
    parts = [[array for own in column for array in own] for column in columns]
    if pieces[0].lengths is None:
        return per_client.HostData(pieces[0].type_spec, parts, None)
    lengths = np.concatenate([piece.lengths for piece in pieces])
    return per_client.HostData(pieces[0].type_spec, parts, lengths)
