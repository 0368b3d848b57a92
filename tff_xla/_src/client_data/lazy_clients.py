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
    spec: fl.Type

    def read(self, positions: Sequence[int]) -> list[per_client.OnHost]:
        """Loads some of the cohort, and returns its atoms."""
        ids = [self.ids[position] for position in positions]
        with structures.inside("population"):
            members = list(map(self.load, ids))
            return bulk_convert.split(
                members, self.spec, lambda i: f", the client {ids[i]!r}"
            )


@dataclasses.dataclass(frozen=True, eq=False)
class Unloaded(per_client.PerClient):
    """One atom of a `Source`."""

    source: Source
    index: int

    def __len__(self) -> int:
        return len(self.source.ids)

    def member(self, client: int) -> Any:
        return self.source.read([client])[self.index].member(0)

    def select(self, clients: np.ndarray) -> "Unloaded":
        ids = [self.source.ids[client] for client in clients]
        return Unloaded(dataclasses.replace(self.source, ids=ids), self.index)


def loaded(atoms: Sequence[Any], mesh: jax.sharding.Mesh) -> list[Any]:
    """Loads this host's share. Other hosts' clients have only their shapes."""
    read = functools.cache(lambda source: _read_share(source, mesh))
    return [read(x.source)[x.index] if isinstance(x, Unloaded) else x for x in atoms]


def _read_share(source: Source, mesh: jax.sharding.Mesh) -> list[per_client.OnHost]:
    if not mesh.is_multi_process:
        return source.read(range(len(source.ids)))
    shares, here = multihost.shares(mesh, len(source.ids)), jax.process_index()
    subject = f"load the cohort {multihost.fingerprint(repr(source.ids).encode())}"
    try:
        own = {i: source.read(s[0]) for i, s in enumerate(shares) if here in s[2]}
    except Exception as error:  # The others must not wait for this host.
        multihost.exchange(mesh, subject, f"{type(error).__name__}: {error}")
        raise
    outline = {i: list(map(_outline, atoms)) for i, atoms in own.items()}
    messages = multihost.exchange(mesh, subject, outline)
    for process, message in messages.items():
        if isinstance(message, str):
            raise RuntimeError(f"Host {process} could not load its clients: {message}")
    specs = structures.atom_types(source.spec)
    pieces = [
        own[i]
        if i in own
        else list(map(_stand_in, specs, messages[min(processes)][str(i)]))
        for i, (_, _, processes) in enumerate(shares)
    ]
    return list(map(_joined, zip(*pieces, strict=True)))


def _outline(atom: per_client.OnHost) -> Any:
    shapes = [[getattr(array, "shape", None) for array in part] for part in atom.parts]
    return shapes, None if atom.lengths is None else atom.lengths.tolist()


def _stand_in(spec: fl.Type, outline: Any) -> per_client.OnHost:
    """Returns another host's atom with arrays that take no memory."""
    shapes, lengths = outline

    @functools.cache
    def blank(part: fl.Type, *shape: int) -> Any:
        if isinstance(part, fl.SequenceType):
            return sequences.Listed([])
        return np.broadcast_to(np.zeros((), structures.dtype_of(part)), shape)

    types = structures.atom_types(getattr(spec, "element", spec))
    parts = [
        [blank(t, *(s or ())) for s in own]
        for t, own in zip(types, shapes, strict=True)
    ]
    return per_client.OnHost(
        spec, parts, None if lengths is None else np.array(lengths, np.int32)
    )


def _joined(pieces: Sequence[Any]) -> per_client.OnHost:
    columns = zip(*(piece.parts for piece in pieces), strict=True)
    parts = [[array for own in column for array in own] for column in columns]
    if pieces[0].lengths is None:
        return per_client.OnHost(pieces[0].spec, parts, None)
    lengths = np.concatenate([piece.lengths for piece in pieces])
    return per_client.OnHost(pieces[0].spec, parts, lengths)
