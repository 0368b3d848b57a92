"""Turns flat values into what a call returns."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.runtime.client_data.per_client import (
    DeviceData,
    PerClient,
    PlanValue,
    members,
)
from tff_xla._src.runtime.devices import multihost
from tff_xla._src.values import structures


class ClientValues(Sequence[Any]):
    """A value at the clients, in the caller's order.

    It stays on the devices until a member is read, and can be passed to another call.
    """

    def __init__(
        self, type_spec: fl.Type, values: Sequence[PlanValue], count: int
    ) -> None:
        self._type_spec, self._flat_values, self._count = type_spec, values, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int | slice) -> PyTree:
        client, values = range(self._count)[index], self._flat_values
        if isinstance(client, range):
            chosen = np.array(client, np.intp)
            values = [
                x.select(chosen) if isinstance(x, PerClient) else x for x in values
            ]
            return ClientValues(self._type_spec, values, len(client))
        own = (x.member(client) if isinstance(x, PerClient) else x for x in values)
        return to_python(own, self._type_spec, self._count)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ClientValues) and list(self) == list(other)

    def __repr__(self) -> str:
        if self._count > 100:
            return f"<{self._count} x {self._type_spec}>"
        return repr(list(self))

    def _unzipped(self) -> PyTree:
        """Returns a member's structure, with a `ClientValues` for each flat value."""
        rest = iter(self._flat_values)
        return structures.build(
            self._type_spec, lambda part: ClientValues(part, [next(rest)], self._count)
        )

    def _arrays(self) -> list[np.ndarray]:
        """Lists a copy on the host for each client. The members must be tensors."""
        [value] = self._flat_values
        if isinstance(value, DeviceData) and isinstance(value.value, jax.Array):
            return [row.copy() for row in multihost.rows(value.value, value.places)]
        return list(map(np.array, members(value, self._count)))

    def _flat_values_as(self, member: fl.Type) -> Sequence[PlanValue]:
        """Returns the flat values if they have this type as they are, else none."""
        return self._flat_values if member.is_assignable_from(self._type_spec) else []


def to_python(
    values: Iterable[PlanValue], type_spec: fl.Type, count: int, plain: bool = False
) -> PyTree:
    """Puts flat values together as `type_spec` says. `plain` is as in `build`."""
    return _built(iter(values), count, plain, type_spec)


# A recursive closure would keep the arrays until the next garbage collection.
def _built(rest: Iterator[Any], count: int, plain: bool, type_spec: fl.Type) -> PyTree:
    def make(part: fl.Type) -> PyTree:
        if isinstance(part, fl.TensorType):
            return _tensor(next(rest))
        if not isinstance(part, fl.FederatedType):
            return [to_python(e, part.element, count) for e in next(rest).elements]
        if part.all_equal:
            return _built(rest, count, plain, part.member)
        own = [next(rest) for _ in structures.flat_types(part)]
        return ClientValues(part.member, own, count)

    return structures.build(type_spec, make, plain)


def _tensor(array: Array) -> Array | bytes:
    dtype = array.dtype
    if dtype.hasobject:
        return array.copy()[()]
    if dtype.itemsize > 4 and jax.dtypes.canonicalize_dtype(dtype) != dtype:
        # As a JAX array, the next operation would truncate it.
        return np.array(multihost.fetch(array))
    return array if isinstance(array, jax.Array) else jax.device_put(np.asarray(array))
