"""`tff_xla.pack`, and the reader of arguments that may be traced."""

import functools
from collections.abc import Sequence

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, PyTree
from tff_xla._src.entry_points.to_jax import dtypes, packed
from tff_xla._src.entry_points.to_jax.packed import Packed
from tff_xla._src.runtime.client_data import (
    arguments,
    bulk_convert,
    host_copies,
    per_client,
)
from tff_xla._src.runtime.client_data.per_client import HostData
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import columns, pytrees


def pack(data: object, member_type: object) -> Packed:
    """Returns the clients' data as a pytree of arrays, for a function of `to_jax`.

    Pass the result to a jitted function as an argument, and JAX does not copy the data
    into the program.

    Args:
        data: A `Population`, a cohort, or any other value at the clients.
        member_type: The type of one client's data.

    Returns:
        A value at the clients. `result[positions]` is a cohort, also if the positions
        are traced, and copies no data. Positions count from 0; they are not ids.

    Examples:
        >>> packed = tff_xla.pack([[1.0, 2.0], [3.0], []], fl.SequenceType(np.float32))
        >>> packed[[2, 0]]
        <2 packed clients of type float32*>
    """
    member, reader = fl.to_type(member_type), TracedReader()
    member = member.member if isinstance(member, fl.FederatedType) else member
    with structures.inside("data"):
        reader.read(data, fl.FederatedType(member, fl.CLIENTS))
    try:
        values = [reader.flat_value(i) for i in range(len(reader.parts))]
    except errors.NotCompilableError as error:
        raise NotImplementedError(f"{member} cannot be packed: {error}.") from None
    if any(isinstance(value, packed.Chosen) for value in values):
        raise TypeError("The data are packed already.")
    rows = np.arange(reader.count or 0, dtype=np.int32)
    return jax.tree.map(jnp.asarray, Packed(values, rows, member))


class TracedReader(arguments.Reader):
    """Builds a pytree of arrays for each flat value, without looking into tracers."""

    held = (Packed, *arguments.Reader.held)

    def __init__(self) -> None:
        # Lists stay `HostData` for now, so that only those in use are packed.
        self.parts: list[PyTree | HostData] = []
        self._dims = columns.Dims("clients")  # Tensors share sizes that agree.

    def flat_value(self, index: int) -> PyTree:
        """Returns one of the flat values that were read."""
        if not isinstance(part := self.parts[index], HostData):
            return part
        dims = self._dims if part.lengths is None else columns.Dims(f"input {index}")
        return packed.of_lists(part, dims)

    def fields(
        self, value: object, type_spec: fl.StructType
    ) -> list[tuple[object, fl.Type]]:
        """Skips the fields that hold no tensors, whatever was passed for them."""
        fields = super().fields(value, type_spec)
        return [(x, field) for x, field in fields if structures.flat_types(field)]

    def is_stack(self, value: object, member: fl.Type) -> bool:
        def is_numeric(x: Array, part: fl.Type) -> bool:
            kind = getattr(x.dtype, "kind", "O")  # A PRNG key's dtype has none.
            return kind not in "OSU" and isinstance(part, fl.TensorType)

        if _is_foreign(value):
            return True
        element = getattr(member, "element", member)
        return arguments.has_arrays(value, element, is_numeric)

    def add_tensor(self, value: object, type_spec: fl.TensorType) -> None:
        self.parts.append(pytrees.as_pytree(dtypes.read(value, type_spec)))

    def add_sequence(self, value: object, type_spec: fl.SequenceType) -> None:
        if self.is_stack(value, type_spec) and not _is_foreign(value):
            stacks = _stacks(value, type_spec.element, 1)
            self.parts.append(packed.of_stacks([x[None] for x in stacks]))
        else:
            self.parts += _split([value], type_spec, lambda _: "")

    def add_held(self, value: Packed | arguments.Held, member: fl.Type) -> int:
        if isinstance(value, Packed):
            self.parts += value._chosen(member, f"input {len(self.parts)}")
            return len(value)
        reader = arguments.ConcreteReader()
        count = reader.add_held(value, member)
        pairs = zip(reader.flat_values, structures.flat_types(member), strict=True)
        self.parts += [per_client.to_host(x, part, count) for x, part in pairs]
        return count

    def add_stack(self, value: object, member: fl.Type) -> int:
        if _is_foreign(value):
            return self.add_list(value, member)
        if isinstance(member, fl.SequenceType):
            stacks = _stacks(value, member.element, 2)
            self.parts.append(packed.of_stacks(stacks))
        else:
            stacks = _stacks(value, member, 1)
            self.parts += stacks
        return len(stacks[0])

    def add_list(self, value: object, member: fl.Type) -> int:
        members = _as_list(value, fl.FederatedType(member, fl.CLIENTS))
        self.parts += _split(members, member, ", client {}".format)
        return len(members)


def _is_foreign(value: object) -> bool:
    """Tells another library's array, which is a stack as it is in a plain call."""
    return hasattr(value, "shape") and not isinstance(value, jax.Array | np.ndarray)


def _stacks(value: object, type_spec: fl.Type, leading: int) -> list[Array]:
    """Reads arrays that have `leading` more axes than the tensors of `type_spec`."""
    sizes: list[int | None] = [None] * leading  # The first array sets them for all.

    def read(x: Array, part: fl.TensorType) -> Array:
        shape = [None] * max(x.ndim - leading, 0) if part.shape is None else part.shape
        array = dtypes.read(x, fl.TensorType(part.dtype, [*sizes, *shape]))
        sizes[:] = array.shape[:leading]
        return array

    return structures.flatten(value, type_spec, read)


def _as_list(value: object, type_spec: fl.Type) -> Sequence[object]:
    """As `bulk_convert.as_list`, also for tracers."""
    if isinstance(value, jax.core.Tracer) and value.ndim:
        return list(value)
    return bulk_convert.as_list(
        value, type_spec, lambda x: x if dtypes.is_traced(x) else host_copies.take(x)
    )


def _split(
    members: Sequence[object], type_spec: fl.Type, where: bulk_convert.Where
) -> list[HostData]:
    """As `bulk_convert.split`. Members that hold tracers are read one by one."""
    if not dtypes.is_traced(members):
        return bulk_convert.split(members, type_spec, where)

    def flatten(part: fl.Type, value: object) -> tuple[sequences.FlatValue, ...]:
        return tuple(structures.flatten(value, part, read))

    def read(value: object, part: fl.Type) -> sequences.FlatValue:
        if isinstance(part, fl.TensorType):
            return dtypes.read(value, part)
        one, elements = functools.partial(flatten, part.element), _as_list(value, part)
        return sequences.Listed(bulk_convert.each(one, elements, ", element {}".format))

    rows = bulk_convert.each(functools.partial(flatten, type_spec), members, where)
    pairs = zip(structures.flat_types(type_spec), zip(*rows, strict=True), strict=True)
    return [HostData.of(part, column, copy=False) for part, column in pairs]
