"""Turns atoms into what a call returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import structures
from tff_xla._src.client_data import per_client
from tff_xla._src.devices import multihost


class ClientValues(Sequence[Any]):
    """A value at the clients, in the caller's order.

    It stays on the devices until a member is read, and can be passed to another call.
    """

    def __init__(self, spec: fl.Type, atoms: Sequence[Any], count: int) -> None:
        self._spec, self._atoms, self._count = spec, atoms, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        client = range(self._count)[index]
        if isinstance(client, range):
            chosen = np.array(client, np.intp)
            atoms = [
                atom.select(chosen) if isinstance(atom, per_client.PerClient) else atom
                for atom in self._atoms
            ]
            return ClientValues(self._spec, atoms, len(client))
        own = (
            atom.member(client) if isinstance(atom, per_client.PerClient) else atom
            for atom in self._atoms
        )
        return to_python(own, self._spec, self._count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ClientValues) and list(self) == list(other)

    def __repr__(self) -> str:
        return (
            repr(list(self))
            if self._count <= 100
            else f"<{self._count} x {self._spec}>"
        )


def atoms_of(values: ClientValues, spec: fl.Type) -> Sequence[Any] | None:
    """Returns the atoms as they are, if they have the member type `spec`."""
    return values._atoms if spec.is_assignable_from(values._spec) else None


def to_python(
    atoms: Iterable[Any], spec: fl.Type, count: int, plain: bool = False
) -> Any:
    """Returns the value of type `spec` that `atoms` make up."""
    rest = iter(atoms)

    def make(part: fl.Type) -> Any:
        if isinstance(part, fl.TensorType):
            return _tensor(next(rest))
        if not isinstance(part, fl.FederatedType):
            return [to_python(e, part.element, count) for e in next(rest).elements]
        if part.all_equal:
            return structures.build(part.member, make, plain)
        own = [next(rest) for _ in structures.atom_types(part)]
        return ClientValues(part.member, own, count)

    return structures.build(spec, make, plain)


def _tensor(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        return array.copy()[()]
    if dtype.itemsize > 4 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        # As a JAX array, the next operation would truncate it.
        return np.array(multihost.fetch(array))
    return array if isinstance(array, jax.Array) else jax.device_put(np.asarray(array))
