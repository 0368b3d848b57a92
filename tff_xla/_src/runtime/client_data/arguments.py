"""Checks the argument of a call, and turns it into flat values."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base.types import Array
from tff_xla._src.runtime.client_data import bulk_convert, host_copies, per_client
from tff_xla._src.runtime.client_data.client_values import ClientValues
from tff_xla._src.runtime.client_data.population import Cohort, Population
from tff_xla._src.values import structures
from tff_xla._src.values.structures import MismatchError, foreign

Held = Population | Cohort | ClientValues


class Reader(abc.ABC):
    """The one walk over an argument. A subclass builds what it needs from each part.

    A value at the clients has one of three forms:

    - held: an object of ours, such as a cohort or an earlier result;
    - a stack: arrays whose first axis is the clients;
    - a list, or any other iterable, with one member for each client.

    If its members are structs, it may also be one struct whose fields are held or are
    stacks. The methods for the three forms return the number of clients.
    """

    held: tuple[type, ...] = (Population, Cohort, ClientValues)
    count: int | None = None  # The number of clients, once a value at them is read.

    @abc.abstractmethod
    def add_tensor(self, value: object, type_spec: fl.TensorType) -> None:
        """Takes a tensor that does not vary by client."""

    @abc.abstractmethod
    def add_sequence(self, value: object, type_spec: fl.SequenceType) -> None:
        """Takes a sequence that does not vary by client."""

    @abc.abstractmethod
    def add_held(self, value: Any, member: fl.Type) -> int:
        """Takes an instance of a class in `held`."""

    @abc.abstractmethod
    def add_stack(self, value: object, member: fl.Type) -> int:
        """Takes a value for which `is_stack` is true."""

    @abc.abstractmethod
    def add_list(self, value: object, member: fl.Type) -> int:
        """Takes any other value at the clients, and refuses what it cannot list."""

    @abc.abstractmethod
    def is_stack(self, value: object, member: fl.Type) -> bool:
        """Tells whether `value` is a stack. `member` is a tensor or sequence type."""

    def fields(
        self, value: object, type_spec: fl.StructType
    ) -> Iterable[tuple[object, fl.Type]]:
        """Lists the fields to read in a struct of stacks, each with its type."""
        return zip(structures.fields(value, type_spec), type_spec, strict=True)

    def read(self, value: object, type_spec: fl.Type | None) -> None:
        """Reads a whole argument. Its type is `None` if the computation takes none."""
        if type_spec is not None:
            structures.flatten(value, type_spec, self.read_part)

    def read_part(self, value: object, type_spec: fl.Type) -> None:
        """Reads what is not a struct. A function is skipped: it is in the plan."""
        if isinstance(type_spec, fl.TensorType):
            self.add_tensor(value, type_spec)
        elif isinstance(type_spec, fl.FederatedType):
            read = self.read if type_spec.all_equal else self.read_clients
            read(value, type_spec.member)
        elif isinstance(type_spec, fl.SequenceType):
            self.add_sequence(value, type_spec)

    def read_clients(self, value: object, member: fl.Type) -> None:
        """Reads a value at the clients."""
        if (
            not isinstance(value, self.held)
            and _may_be_struct(value, member)
            and self._holds_all_clients(value, member)
        ):
            self.read_fields(value, member)
        else:
            self.read_whole(value, member)

    def read_fields(self, value: object, member: fl.StructType) -> None:
        """Reads a struct of stacks."""
        for child, field in self.fields(value, member):
            if isinstance(child, self.held) or not isinstance(field, fl.StructType):
                self.read_whole(child, field)
            else:
                self.read_fields(child, field)

    def read_whole(self, value: object, member: fl.Type) -> None:
        """Reads a value in one of the three forms, and checks its number of clients."""
        if isinstance(value, self.held):
            count = self.add_held(value, member)
        elif not isinstance(member, fl.StructType) and self.is_stack(value, member):
            count = self.add_stack(value, member)
        else:
            count = self.add_list(value, member)
        if self.count not in (None, count):
            expected = f"{self.count} clients, as in the values before it"
            raise MismatchError(expected, f"{count} clients")
        self.count = count

    def _holds_all_clients(self, value: object, member: fl.Type) -> bool:
        """Tells whether `value` is held, a stack, or a struct of such values."""
        if isinstance(value, self.held):
            return True
        if not isinstance(member, fl.StructType):
            return self.is_stack(value, member)
        try:
            fields = self.fields(value, member)
        except MismatchError:
            return False
        return all(self._holds_all_clients(child, field) for child, field in fields)


class ConcreteReader(Reader):
    """Builds the flat values of a plain call, in which nothing is traced."""

    def __init__(self) -> None:
        self.flat_values: list[per_client.PlanValue] = []
        self.cohort: Population | Cohort | None = None  # The first; errors use its ids.

    def read_part(self, value: object, type_spec: fl.Type) -> None:
        if isinstance(value, jax.core.Tracer):
            got = "a JAX tracer; call the computation outside `jit`, `grad` and `vmap`"
            raise MismatchError(type_spec, got)
        super().read_part(value, type_spec)

    def is_stack(self, value: object, member: fl.Type) -> bool:
        return hasattr(value, "shape")  # The arrays of other libraries count too.

    def add_tensor(self, value: object, type_spec: fl.TensorType) -> None:
        tensor = structures.to_tensor(value, type_spec)
        self.flat_values.append(host_copies.private(tensor))

    def add_sequence(self, value: object, type_spec: fl.SequenceType) -> None:
        if _is_stacked_sequence(value, type_spec):
            value = bulk_convert.rows(value, type_spec.element, stacked=True)
        [data] = bulk_convert.split([value], type_spec, lambda _: "")
        self.flat_values.append(per_client.host_copy(data.member(0)))

    def add_held(self, value: Held, member: fl.Type) -> int:
        values = value._flat_values_as(member)
        if isinstance(value, ClientValues) and not values:
            return self.add_list(value, member)  # Another type, which may convert.
        if self.cohort is None and not isinstance(value, ClientValues):
            self.cohort = value
        self.flat_values += values
        return len(value)

    def add_stack(self, value: object, member: fl.Type) -> int:
        if not (
            (type(value) is np.ndarray or isinstance(value, jax.Array))
            and isinstance(member, fl.TensorType)
            and value.ndim > 0
            and value.dtype == member.dtype
            and not structures.has_text(member)
            and structures.fits(value.shape[1:], member)
        ):
            return self.add_list(value, member)  # It is converted on the host.
        if isinstance(value, np.ndarray):
            shapes = [value.shape[1:]] * len(value)
            part = cast(Sequence[Any], value)
            self.flat_values.append(per_client.HostData(member, [part], None, [shapes]))
            return len(value)
        places = np.arange(len(value), dtype=np.int32)
        if host_copies.may_be_a_view(value):
            with jax.enable_x64(True):
                value = jax.device_put(host_copies.private(value))
        self.flat_values.append(per_client.DeviceData(value, places))
        return len(places)

    def add_list(self, value: object, member: fl.Type) -> int:
        members = list_clients(value, member)
        self.flat_values += bulk_convert.split(members, member, ", client {}".format)
        return len(members)


def read_argument(value: object, type_spec: fl.Type | None) -> ConcreteReader:
    """Returns a reader that has read the argument of a plain call."""
    reader = ConcreteReader()
    try:  # `structures.inside` would do the same, but is slower, and this runs often.
        reader.read(value, type_spec)
    except MismatchError as error:
        raise error.at("argument") from None
    return reader


def flatten_argument(
    value: object, type_spec: fl.Type | None
) -> tuple[list[per_client.PlanValue], int | None]:
    """Returns the flat values, and the number of clients if the argument has any."""
    reader = read_argument(value, type_spec)
    return reader.flat_values, reader.count


def list_clients(
    value: object, member: fl.Type, keep: Callable[[object], object] = host_copies.take
) -> Sequence[object]:
    """Lists the members of a value at the clients. `keep` is as in `as_list`."""
    if _is_stacked_sequence(value, member):
        clients = bulk_convert.rows(value, member.element, stacked=True)
        return [bulk_convert.rows(x, member.element, stacked=True) for x in clients]
    return bulk_convert.as_list(value, fl.FederatedType(member, fl.CLIENTS), keep)


def has_arrays(
    value: object, type_spec: fl.Type, accept: Callable[[Array, fl.Type], bool]
) -> bool:
    """Tells whether `value` has an acceptable array for each flat value of a type."""

    def is_accepted(x: object, part: fl.Type) -> bool:
        return isinstance(x, jax.Array | np.ndarray) and accept(x, part)

    try:
        found = structures.flatten(value, type_spec, is_accepted)
    except MismatchError:
        return False
    return bool(found) and all(found)


def _may_be_struct(value: object, type_spec: fl.Type) -> bool:
    """Tells whether `value` could be one struct, rather than a list of them.

    A list or a tuple can be only if the type declares that container.
    """
    if not isinstance(type_spec, fl.StructType):
        return False
    if type(value) in (list, tuple) and (
        type(value) is not (type_spec.python_container or tuple)
        or any(dict(type_spec.items()))
    ):
        return False
    return bool(structures.flat_types(type_spec))


def _is_stacked_sequence(value: object, type_spec: fl.Type) -> bool:
    """Tells a struct of arrays from a list of the structs that are the elements."""
    return (
        isinstance(type_spec, fl.SequenceType)
        and _may_be_struct(value, type_spec.element)
        and not foreign.is_table(value)
        and has_arrays(value, type_spec.element, lambda x, _: not foreign.is_table(x))
    )
