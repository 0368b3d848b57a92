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
class LazyData(PerClient):
    """The flat value at `index` of a cohort that is not loaded yet."""

    load: Callable[[Hashable], object]
    ids: tuple[Hashable, ...]
    member_type: fl.Type
    index: int

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, positions: Sequence[int]) -> list[HostData]:
        """Loads some of the cohort, and returns all their flat values."""
        ids = [self.ids[position] for position in positions]
        with structures.inside("population"):
            members, where = list(map(self.load, ids)), bulk_convert.by_id(ids)
            return bulk_convert.split(members, self.member_type, where)

    def member(self, client: int) -> sequences.FlatValue:
        return self.read([client])[self.index].member(0)

    def select(self, clients: np.ndarray) -> "LazyData":
        return dataclasses.replace(self, ids=tuple(self.ids[i] for i in clients))

    def to_host(self, type_spec: fl.Type) -> HostData:
        return self.read(range(len(self)))[self.index]


def loaded(values: Sequence[PlanValue], mesh: jax.sharding.Mesh) -> list[PlanValue]:
    """Loads this host's share. Other hosts' clients have only their shapes."""
    cohorts: dict[Hashable, list[HostData]] = {}

    def read(value: LazyData) -> HostData:
        if (key := (value.load, value.ids)) not in cohorts:
            cohorts[key] = _read_share(value, mesh)
        return cohorts[key][value.index]

    return [read(x) if isinstance(x, LazyData) else x for x in values]


def _read_share(source: LazyData, mesh: jax.sharding.Mesh) -> list[HostData]:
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
    types = structures.flat_types(source.member_type)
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
