"""Checks arguments that may be traced, and turns them into atoms."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import errors, sequences, structures
from tff_xla._src.client_data import (
    arguments,
    bulk_convert,
    host_copies,
    lazy_clients,
    per_client,
)
from tff_xla._src.sequences import columns, pytrees
from tff_xla._src.to_jax import dtypes, packed


def pack(data: Any, member_type: Any) -> packed.Packed:
    """Returns the clients' data as a pytree of arrays, for a function of `to_jax`.

    As an argument of a `jit`, they are not copied into its program. `result[positions]`
    is a cohort, also if the positions are traced, and copies no data.

    Args:
        data: A `Population`, a cohort, or any other value at the clients.
        member_type: The type of one client's data.

    >>> pack([[1.0, 2.0], [3.0], []], fl.SequenceType(np.float32))[[2, 0]]
    <2 packed clients of type float32*>
    """
    spec, reader = fl.to_type(member_type), Reader()
    spec = spec.member if isinstance(spec, fl.FederatedType) else spec
    with structures.inside("data"):
        reader.read(data, fl.FederatedType(spec, fl.CLIENTS))
    try:
        atoms = [make() for make in reader.atoms]
    except errors.NotCompilableError as error:
        raise NotImplementedError(f"{spec} cannot be packed: {error}.") from None
    if any(isinstance(atom, packed.Chosen) for atom in atoms):
        raise TypeError("The data are packed already.")
    rows = np.arange(reader.count or 0, dtype=np.int32)
    return jax.tree.map(jnp.asarray, packed.Packed(atoms, rows, spec))


class Reader:
    """Lists a function for each atom, so that only those in use are packed."""

    def __init__(self) -> None:
        self.atoms: list[Callable[[], Any]] = []
        self.count: int | None = None
        self._dims = columns.Dims("clients")  # Tensors share sizes that agree.

    def read(self, value: Any, spec: fl.Type) -> None:
        structures.flatten(value, spec, self._part)

    def _part(self, value: Any, spec: fl.Type) -> None:
        if isinstance(spec, fl.TensorType):
            self._ready(pytrees.seal(dtypes.read(value, spec)))
        elif isinstance(spec, fl.SequenceType) and _is_stacked(value, spec.element):
            self._ready(packed.of_stacks([x[None] for x in _stacks(value, spec, 1)]))
        elif isinstance(spec, fl.SequenceType):
            self._lists(_split([value], spec, lambda _: ""))
        elif isinstance(spec, fl.FederatedType) and spec.all_equal:
            self.read(value, spec.member)
        elif isinstance(spec, fl.FederatedType):
            self._clients(value, spec.member)

    def _clients(self, value: Any, spec: fl.Type) -> None:
        if isinstance(value, packed.Packed):
            self._ready(*packed.chosen(value, spec, f"input {len(self.atoms)}"))
            self._count(len(value))
        elif isinstance(value, arguments.WHOLE):
            reader = arguments.to_atoms(value, fl.FederatedType(spec, fl.CLIENTS))
            types = structures.atom_types(spec)
            pairs = zip(reader[0], types, strict=True)
            self._lists([_on_host(*pair, len(value)) for pair in pairs])
            self._count(len(value))
        elif not _is_whole(value, spec):
            if isinstance(value, Mapping):
                expected = f"a list with a {spec} for each client"
                raise structures.MismatchError(expected, "a mapping")
            members = _listed(value, fl.FederatedType(spec, fl.CLIENTS))
            self._lists(_split(members, spec, lambda i: f", client {i}"))
            self._count(len(members))
        elif isinstance(spec, fl.StructType):
            for child, field in zip(structures.fields(value, spec), spec, strict=True):
                if structures.atom_types(field):
                    self._clients(child, field)
        elif isinstance(spec, fl.SequenceType):
            stacks = _stacks(value, spec, 2)
            self._ready(packed.of_stacks(stacks))
            self._count(len(stacks[0]))
        else:
            self._ready(*_stacks(value, spec, 1))
            self._count(len(value))

    def _ready(self, *atoms: Any) -> None:
        self.atoms += [functools.partial(lambda atom: atom, atom) for atom in atoms]

    def _lists(self, atoms: list[per_client.OnHost]) -> None:
        for atom in atoms:
            own = columns.Dims(f"input {len(self.atoms)}")
            dims = self._dims if atom.lengths is None else own
            self.atoms.append(functools.partial(packed.of_lists, atom, dims))

    def _count(self, count: int) -> None:
        self.count = arguments.agreed(self.count, count)


def _is_whole(value: Any, spec: fl.Type) -> bool:
    """Tells a value with all the clients in each field from a list of clients."""
    if isinstance(value, (packed.Packed, *arguments.WHOLE)):
        return True
    if not isinstance(spec, fl.StructType):
        return _is_stacked(value, getattr(spec, "element", spec))
    if type(value) in (list, tuple) and (
        type(value) is not (spec.python_container or tuple) or any(dict(spec.items()))
    ):
        return False
    try:
        pairs = list(zip(structures.fields(value, spec), spec, strict=True))
    except structures.MismatchError:
        return False
    return bool(structures.atom_types(spec)) and all(
        _is_whole(child, field) or not structures.atom_types(field)
        for child, field in pairs
    )


def _is_stacked(value: Any, spec: fl.Type) -> bool:
    """Tells whether `value` has an array of numbers for each tensor of `spec`."""

    def is_array(x: Any, part: fl.Type) -> bool:
        numbers = isinstance(x, jax.Array | np.ndarray) and x.dtype.kind not in "OSU"
        return numbers and isinstance(part, fl.TensorType)

    try:
        found = structures.flatten(value, spec, is_array)
    except structures.MismatchError:
        return False
    return bool(found) and all(found)


def _stacks(value: Any, spec: fl.Type, leading: int) -> list[Any]:
    """Reads arrays that have `leading` more axes than the tensors of `spec`."""
    sizes: list[int | None] = [None] * leading

    def read(x: Any, part: fl.TensorType) -> Any:
        shape = [None] * max(x.ndim - leading, 0) if part.shape is None else part.shape
        array = dtypes.read(x, fl.TensorType(part.dtype, [*sizes, *shape]))
        sizes[:] = array.shape[:leading]
        return array

    return structures.flatten(value, getattr(spec, "element", spec), read)


def _listed(value: Any, spec: fl.Type) -> Any:
    if isinstance(value, jax.core.Tracer) and value.ndim:
        return list(value)
    return bulk_convert.as_list(
        value, spec, lambda x: x if dtypes.is_traced(x) else host_copies.take(x)
    )


def _split(
    members: Any, spec: fl.Type, where: bulk_convert.Where
) -> list[per_client.OnHost]:
    if not dtypes.is_traced(members):
        return bulk_convert.split(members, spec, where)

    def atom(value: Any, part: fl.Type) -> Any:
        if isinstance(part, fl.TensorType):
            return dtypes.read(value, part)
        elements = []
        for i, element in enumerate(_listed(value, part)):
            with structures.inside(f", element {i}"):
                elements.append(tuple(structures.flatten(element, part.element, atom)))
        return sequences.Listed(elements)

    rows = []
    for i, member in enumerate(members):
        with structures.inside(where(i)):
            rows.append(structures.flatten(member, spec, atom))
    pairs = zip(structures.atom_types(spec), zip(*rows, strict=True), strict=True)
    return [_gathered(part, column) for part, column in pairs]


def _gathered(spec: fl.Type, members: Any) -> per_client.OnHost:
    """As `OnHost.of`, without the copies that a tracer does not allow."""
    if isinstance(spec, fl.TensorType):
        return per_client.OnHost(spec, [members], None)
    parts = list(zip(*(e for member in members for e in member.elements), strict=True))
    lengths = np.array([len(member.elements) for member in members], np.int32)
    return per_client.OnHost(spec, parts, lengths)


def _on_host(atom: Any, spec: fl.Type, count: int) -> per_client.OnHost:
    """Returns a cohort's own data, without the rest of its population."""
    if isinstance(atom, per_client.Selected):
        return atom.stock.select(atom.clients)
    if isinstance(atom, lazy_clients.Unloaded):
        return atom.source.read(range(count))[atom.index]
    return per_client.OnHost.of(spec, per_client.members(atom, count))
