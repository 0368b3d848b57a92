"""Clients that a function loads, each only on the host that runs it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.runtime.client_data import bulk_convert
from tff_xla._src.runtime.client_data.per_client import HostData, PerClient, PlanValue
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import sequences, structures

# What another host is told of a `HostData`: its arrays' shapes, and its lengths.
_Outline = tuple[list[list[Sequence[int] | None]], list[int] | None]


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """A cohort to load, and the type of its members."""

    load: Callable[[Hashable], object]
    ids: Sequence[Hashable]
    type_spec: fl.Type

    def read(self, positions: Sequence[int]) -> list[HostData]:
        """Loads some of the cohort, and returns its flat values."""
        ids = [self.ids[position] for position in positions]
        with structures.inside("population"):
            members = list(map(self.load, ids))
            return bulk_convert.split(members, self.type_spec, bulk_convert.by_id(ids))


@dataclasses.dataclass(frozen=True, eq=False)
class LazyData(PerClient):
    """One flat value of a cohort that is not loaded. The others share its `source`."""

    source: _Source
    index: int

    def __len__(self) -> int:
        return len(self.source.ids)

    def member(self, client: int) -> sequences.FlatValue:
        return self.source.read([client])[self.index].member(0)

    def select(self, clients: np.ndarray) -> "LazyData":
        ids = [self.source.ids[client] for client in clients]
        return LazyData(dataclasses.replace(self.source, ids=ids), self.index)

    def to_host(self, type_spec: fl.Type) -> HostData:
        return self.source.read(range(len(self)))[self.index]


def flat_values(
    load: Callable[[Hashable], object], ids: Sequence[Hashable], member: fl.Type
) -> list[LazyData]:
    """Returns the flat values of the cohort `ids`, without loading it."""
    source = _Source(load, ids, member)
    return [LazyData(source, i) for i in range(len(structures.flat_types(member)))]


def loaded(values: Sequence[PlanValue], mesh: jax.sharding.Mesh) -> list[PlanValue]:
    """Loads this host's share. Other hosts' clients have only their shapes."""
    read = functools.cache(lambda source: _read_share(source, mesh))
    return [read(x.source)[x.index] if isinstance(x, LazyData) else x for x in values]


def _read_share(source: _Source, mesh: jax.sharding.Mesh) -> list[HostData]:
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
    types = structures.flat_types(source.type_spec)
    pieces = [
        own[i]
        if i in own
        else list(map(_stand_in, types, messages[min(processes)][str(i)]))
        for i, (_, _, processes) in enumerate(shares)
    ]
    return list(map(_joined, zip(*pieces, strict=True)))


def _outline(value: HostData) -> _Outline:
    shapes = [[getattr(array, "shape", None) for array in part] for part in value.parts]
    return shapes, None if value.lengths is None else value.lengths.tolist()


def _stand_in(type_spec: fl.Type, outline: _Outline) -> HostData:
    """Returns another host's flat value, with arrays that take no memory."""
    shapes, lengths = outline

    @functools.cache
    def blank(part: fl.Type, *shape: int) -> sequences.FlatValue:
        if isinstance(part, fl.SequenceType):
            return sequences.Listed([])
        return np.broadcast_to(np.zeros((), structures.dtype_of(part)), shape)

    types = structures.flat_types(getattr(type_spec, "element", type_spec))
    parts = [
        [blank(t, *(s or ())) for s in own]
        for t, own in zip(types, shapes, strict=True)
    ]
    counts = None if lengths is None else np.array(lengths, np.int32)
    return HostData(type_spec, parts, counts)


def _joined(pieces: Sequence[HostData]) -> HostData:
    columns = zip(*(piece.parts for piece in pieces), strict=True)
    parts = [[array for own in column for array in own] for column in columns]
    known = [piece.lengths for piece in pieces if piece.lengths is not None]
    lengths = np.concatenate(known) if known else None
    return HostData(pieces[0].type_spec, parts, lengths)
