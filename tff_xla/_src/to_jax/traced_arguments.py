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
    type_spec, reader = fl.to_type(member_type), Reader()
    type_spec = (
        type_spec.member if isinstance(type_spec, fl.FederatedType) else type_spec
    )
    with structures.inside("data"):
        reader.read(data, fl.FederatedType(type_spec, fl.CLIENTS))
    try:
        values = [make() for make in reader.flat_values]
    except errors.NotCompilableError as error:
        raise NotImplementedError(f"{type_spec} cannot be packed: {error}.") from None
    if any(isinstance(value, packed.Chosen) for value in values):
        raise TypeError("The data are packed already.")
    rows = np.arange(reader.count or 0, dtype=np.int32)
    return jax.tree.map(jnp.asarray, packed.Packed(values, rows, type_spec))


class Reader:
    """Lists a function for each atom, so that only those in use are packed."""

    def __init__(self) -> None:
        self.flat_values: list[Callable[[], Any]] = []
        self.count: int | None = None
        self._dims = columns.Dims("clients")  # Tensors share sizes that agree.

    def read(self, value: Any, type_spec: fl.Type) -> None:
        structures.flatten(value, type_spec, self._part)

    def _part(self, value: Any, type_spec: fl.Type) -> None:
        if isinstance(type_spec, fl.TensorType):
            self._ready(pytrees.as_pytree(dtypes.read(value, type_spec)))
        elif isinstance(type_spec, fl.SequenceType) and _is_stacked(
            value, type_spec.element
        ):
            self._ready(
                packed.of_stacks([x[None] for x in _stacks(value, type_spec, 1)])
            )
        elif isinstance(type_spec, fl.SequenceType):
            self._lists(_split([value], type_spec, lambda _: ""))
        elif isinstance(type_spec, fl.FederatedType) and type_spec.all_equal:
            self.read(value, type_spec.member)
        elif isinstance(type_spec, fl.FederatedType):
            self._clients(value, type_spec.member)

    def _clients(self, value: Any, type_spec: fl.Type) -> None:
        if isinstance(value, packed.Packed):
            self._ready(
                *packed.chosen(value, type_spec, f"input {len(self.flat_values)}")
            )
            self._count(len(value))
        elif isinstance(value, arguments.WHOLE):
            reader = arguments.flatten_argument(
                value, fl.FederatedType(type_spec, fl.CLIENTS)
            )
            types = structures.flat_types(type_spec)
            pairs = zip(reader[0], types, strict=True)
            self._lists([_on_host(*pair, len(value)) for pair in pairs])
            self._count(len(value))
        elif not _is_whole(value, type_spec):
            if isinstance(value, Mapping):
                expected = f"a list with a {type_spec} for each client"
                raise structures.MismatchError(expected, "a mapping")
            members = _listed(value, fl.FederatedType(type_spec, fl.CLIENTS))
            self._lists(_split(members, type_spec, lambda i: f", client {i}"))
            self._count(len(members))
        elif isinstance(type_spec, fl.StructType):
            for child, field in zip(
                structures.fields(value, type_spec), type_spec, strict=True
            ):
                if structures.flat_types(field):
                    self._clients(child, field)
        elif isinstance(type_spec, fl.SequenceType):
            stacks = _stacks(value, type_spec, 2)
            self._ready(packed.of_stacks(stacks))
            self._count(len(stacks[0]))
        else:
            self._ready(*_stacks(value, type_spec, 1))
            self._count(len(value))

    def _ready(self, *values: Any) -> None:
        self.flat_values += [
            functools.partial(lambda value: value, value) for value in values
        ]

    def _lists(self, values: list[per_client.HostData]) -> None:
        for value in values:
            own = columns.Dims(f"input {len(self.flat_values)}")
            dims = self._dims if value.lengths is None else own
            self.flat_values.append(functools.partial(packed.of_lists, value, dims))

    def _count(self, count: int) -> None:
        self.count = arguments.agreed(self.count, count)


def _is_whole(value: Any, type_spec: fl.Type) -> bool:
    """Tells a value with all the clients in each field from a list of clients."""
    if isinstance(value, (packed.Packed, *arguments.WHOLE)):
        return True
    if not isinstance(type_spec, fl.StructType):
        return _is_stacked(value, getattr(type_spec, "element", type_spec))
    if type(value) in (list, tuple) and (
        type(value) is not (type_spec.python_container or tuple)
        or any(dict(type_spec.items()))
    ):
        return False
    try:
        pairs = list(zip(structures.fields(value, type_spec), type_spec, strict=True))
    except structures.MismatchError:
        return False
    return bool(structures.flat_types(type_spec)) and all(
        _is_whole(child, field) or not structures.flat_types(field)
        for child, field in pairs
    )


def _is_stacked(value: Any, type_spec: fl.Type) -> bool:
    """Tells whether `value` has an array of numbers for each tensor of `spec`."""

    def is_array(x: Any, part: fl.Type) -> bool:
        numbers = isinstance(x, jax.Array | np.ndarray) and x.dtype.kind not in "OSU"
        return numbers and isinstance(part, fl.TensorType)

    try:
        found = structures.flatten(value, type_spec, is_array)
    except structures.MismatchError:
        return False
    return bool(found) and all(found)


def _stacks(value: Any, type_spec: fl.Type, leading: int) -> list[Any]:
    """Reads arrays that have `leading` more axes than the tensors of `spec`."""
    sizes: list[int | None] = [None] * leading

    def read(x: Any, part: fl.TensorType) -> Any:
        shape = [None] * max(x.ndim - leading, 0) if part.shape is None else part.shape
        array = dtypes.read(x, fl.TensorType(part.dtype, [*sizes, *shape]))
        sizes[:] = array.shape[:leading]
        return array

    return structures.flatten(value, getattr(type_spec, "element", type_spec), read)


def _listed(value: Any, type_spec: fl.Type) -> Any:
    if isinstance(value, jax.core.Tracer) and value.ndim:
        return list(value)
    return bulk_convert.as_list(
        value, type_spec, lambda x: x if dtypes.is_traced(x) else host_copies.take(x)
    )


def _split(
    members: Any, type_spec: fl.Type, where: bulk_convert.Where
) -> list[per_client.HostData]:
    if not dtypes.is_traced(members):
        return bulk_convert.split(members, type_spec, where)

    def flat_value(value: Any, part: fl.Type) -> Any:
        if isinstance(part, fl.TensorType):
            return dtypes.read(value, part)
        elements = []
        for i, element in enumerate(_listed(value, part)):
            with structures.inside(f", element {i}"):
                elements.append(
                    tuple(structures.flatten(element, part.element, flat_value))
                )
        return sequences.Listed(elements)

    rows = []
    for i, member in enumerate(members):
        with structures.inside(where(i)):
            rows.append(structures.flatten(member, type_spec, flat_value))
    pairs = zip(structures.flat_types(type_spec), zip(*rows, strict=True), strict=True)
    return [_gathered(part, column) for part, column in pairs]


def _gathered(type_spec: fl.Type, members: Any) -> per_client.HostData:
    """As `HostData.of`, without the copies that a tracer does not allow."""
    if isinstance(type_spec, fl.TensorType):
        return per_client.HostData(type_spec, [members], None)
    parts = list(zip(*(e for member in members for e in member.elements), strict=True))
    lengths = np.array([len(member.elements) for member in members], np.int32)
    return per_client.HostData(type_spec, parts, lengths)


def _on_host(value: Any, type_spec: fl.Type, count: int) -> per_client.HostData:
    """Returns a cohort's own data, without the rest of its population."""
    if isinstance(value, per_client.CohortView):
        return value.population_data.select(value.clients)
    if isinstance(value, lazy_clients.LazyData):
        return value.source.read(range(count))[value.index]
    return per_client.HostData.of(type_spec, per_client.members(value, count))
