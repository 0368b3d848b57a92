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

    def __init__(self, type_spec: fl.Type, values: Sequence[Any], count: int) -> None:
        self._type_spec, self._flat_values, self._count = type_spec, values, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        client = range(self._count)[index]
        if isinstance(client, range):
            chosen = np.array(client, np.intp)
            values = [
                value.select(chosen)
                if isinstance(value, per_client.PerClient)
                else value
                for value in self._flat_values
            ]
            return ClientValues(self._type_spec, values, len(client))
        own = (
            value.member(client) if isinstance(value, per_client.PerClient) else value
            for value in self._flat_values
        )
        return to_python(own, self._type_spec, self._count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ClientValues) and list(self) == list(other)

    def __repr__(self) -> str:
        return (
            repr(list(self))
            if self._count <= 100
            else f"<{self._count} x {self._type_spec}>"
        )


def flat_values_of(values: ClientValues, type_spec: fl.Type) -> Sequence[Any] | None:
    """Returns the atoms as they are, if they have the member type `spec`."""
    return (
        values._flat_values if type_spec.is_assignable_from(values._type_spec) else None
    )


def to_python(
    values: Iterable[Any], type_spec: fl.Type, count: int, plain: bool = False
) -> Any:
    """Returns the value of type `spec` that `atoms` make up."""
    rest = iter(values)

    def make(part: fl.Type) -> Any:
        if isinstance(part, fl.TensorType):
            return _tensor(next(rest))
        if not isinstance(part, fl.FederatedType):
            return [to_python(e, part.element, count) for e in next(rest).elements]
        if part.all_equal:
            return structures.build(part.member, make, plain)
        own = [next(rest) for _ in structures.flat_types(part)]
        return ClientValues(part.member, own, count)

    return structures.build(type_spec, make, plain)


def _tensor(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        return array.copy()[()]
    if dtype.itemsize > 4 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        # As a JAX array, the next operation would truncate it.
        return np.array(multihost.fetch(array))
    return array if isinstance(array, jax.Array) else jax.device_put(np.asarray(array))
