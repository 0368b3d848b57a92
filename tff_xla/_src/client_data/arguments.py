"""Checks the argument of a call, and turns it into atoms."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import structures
from tff_xla._src.client_data import (
    bulk_convert,
    client_values,
    host_copies,
    per_client,
    population,
)
from tff_xla._src.structures import foreign

_COHORTS = (population.Population, population.Cohort)
WHOLE = (*_COHORTS, client_values.ClientValues)


def flatten_argument(
    value: Any, type_spec: fl.Type | None
) -> tuple[list[Any], int | None]:
    """Returns the atoms, and the number of clients if the argument has any."""
    if type_spec is None:
        return [], None
    reader = _Reader()
    try:
        reader.read(value, type_spec)
    except structures.MismatchError as error:
        raise error.at("argument") from None
    return reader.flat_values, reader.count


class _Reader:
    def __init__(self) -> None:
        self.flat_values: list[Any] = []
        self.count: int | None = None

    def read(self, value: Any, type_spec: fl.Type) -> None:
        structures.flatten(value, type_spec, self._part)

    def _part(self, value: Any, type_spec: fl.Type) -> None:
        if isinstance(value, jax.core.Tracer):
            got = "a JAX tracer; call the computation outside `jit`, `grad` and `vmap`"
            raise structures.MismatchError(type_spec, got)
        if isinstance(type_spec, fl.TensorType):
            self.flat_values.append(
                host_copies.private(structures.to_tensor(value, type_spec))
            )
        elif isinstance(type_spec, fl.FederatedType):
            (self.read if type_spec.all_equal else self._clients)(
                value, type_spec.member
            )
        elif isinstance(type_spec, fl.SequenceType):  # A function is part of the plan.
            if _is_stacked_sequence(value, type_spec):
                value = _unstacked(value, type_spec.element)
            [flat_value] = bulk_convert.split([value], type_spec, lambda _: "")
            self.flat_values.append(per_client.host_copy(flat_value.member(0)))

    def _clients(self, value: Any, type_spec: fl.Type) -> None:
        if isinstance(value, _COHORTS):
            self._add(population.flat_values(value, type_spec), len(value))
        elif isinstance(value, client_values.ClientValues) and (
            values := client_values.flat_values_of(value, type_spec)
        ):
            self._add(values, len(value))
        elif isinstance(type_spec, fl.StructType) and is_struct_of_stacks(
            value, type_spec
        ):
            for child, field in stacks(value, type_spec):
                self._clients(child, field)
        elif _is_stacked_sequence(value, type_spec):
            rows = _unstacked(value, type_spec.element)
            self._clients([_unstacked(x, type_spec.element) for x in rows], type_spec)
        elif _is_stack_on_device(value, type_spec):
            if host_copies.may_be_a_view(value):
                with jax.enable_x64(True):
                    value = jax.device_put(host_copies.private(value))
            places = np.arange(len(value), dtype=np.int32)
            self._add([per_client.DeviceData(value, places)], len(value))
        elif isinstance(value, Mapping):
            raise structures.MismatchError(
                f"a list with a {type_spec} for each client",
                "a mapping; pass its values, or a `tff_xla.Population` of it",
            )
        else:
            members = bulk_convert.as_list(
                value, fl.FederatedType(type_spec, fl.CLIENTS)
            )
            own = bulk_convert.split(members, type_spec, lambda i: f", client {i}")
            self._add(own, len(members))

    def _add(self, values: Sequence[Any], count: int) -> None:
        self.count = agreed(self.count, count)
        self.flat_values += values


def agreed(known: int | None, count: int) -> int:
    """Returns the number of clients, which all values at the clients must share."""
    if known not in (None, count):
        raise structures.MismatchError(
            f"{known} clients, as in the values before it", f"{count} clients"
        )
    return count


def ids_of(value: Any, type_spec: fl.Type | None) -> Sequence[Any] | None:
    """Returns the clients' ids, if a valid argument holds a cohort."""

    def wholes(part: Any, kind: fl.Type) -> list[Any]:
        if not isinstance(kind, fl.FederatedType) or kind.all_equal:
            return []
        if isinstance(kind.member, fl.StructType) and is_struct_of_stacks(
            part, kind.member
        ):
            return [child for child, _ in stacks(part, kind.member)]
        return [part]

    found = itertools.chain.from_iterable(structures.flatten(value, type_spec, wholes))
    return next((x.ids for x in found if isinstance(x, _COHORTS)), None)


def is_struct_of_stacks(value: Any, type_spec: fl.Type) -> bool:
    """Tells a struct of whole client values from a list of the clients' structs.

    A list or a tuple is such a struct only if the type declares that container.
    """
    if type(value) in (list, tuple) and (
        type(value) is not (type_spec.python_container or tuple)
        or any(dict(type_spec.items()))
    ):
        return False
    return bool(structures.flat_types(type_spec)) and _holds_stacks(value, type_spec)


def _holds_stacks(value: Any, type_spec: fl.Type) -> bool:
    if isinstance(value, WHOLE):
        return False
    try:
        children = structures.fields(value, type_spec)
    except structures.MismatchError:
        return False
    return all(
        isinstance(child, WHOLE)
        or (
            _holds_stacks(child, field)
            if isinstance(field, fl.StructType)
            else hasattr(child, "shape")
        )
        for field, child in zip(type_spec, children, strict=True)
    )


def stacks(value: Any, type_spec: fl.Type) -> list[tuple[Any, fl.Type]]:
    """Lists the whole client values in such a struct, each with its member type."""
    if isinstance(value, WHOLE) or not isinstance(type_spec, fl.StructType):
        return [(value, type_spec)]
    pairs = zip(structures.fields(value, type_spec), type_spec, strict=True)
    return [found for child, field in pairs for found in stacks(child, field)]


def _is_stacked_sequence(value: Any, type_spec: fl.Type) -> bool:
    """Tells a struct of arrays from a list of the structs that are the elements."""
    element = type_spec.element if isinstance(type_spec, fl.SequenceType) else None
    if not (isinstance(element, fl.StructType) and is_struct_of_stacks(value, element)):
        return False
    return not foreign.is_table(value) and all(
        isinstance(x, jax.Array | np.ndarray) and not foreign.is_table(x)
        for x, _ in stacks(value, element)
    )


def _unstacked(value: Any, type_spec: fl.StructType) -> list[tuple[Any, ...]]:
    """Lists the rows of a struct of arrays, each as nested tuples."""
    sizes = sorted({x.shape[:1] for x, _ in stacks(value, type_spec)})
    if len(sizes) > 1 or sizes == [()]:
        shapes = [x.shape for x, _ in stacks(value, type_spec)]
        raise structures.MismatchError(
            f"equally long arrays for {type_spec}", f"the shapes {shapes}"
        )

    def rows(part: Any, kind: fl.Type) -> Any:
        if not isinstance(kind, fl.StructType):
            return np.asanyarray(part)
        columns = list(map(rows, structures.fields(part, kind), kind))
        return list(zip(*columns, strict=True)) if columns else [()] * sizes[0][0]

    return rows(value, type_spec)


def _is_stack_on_device(value: Any, type_spec: fl.Type) -> bool:
    return (
        isinstance(value, jax.Array)
        and isinstance(type_spec, fl.TensorType)
        and value.ndim > 0
        and value.dtype == type_spec.dtype
        and structures.fits(value.shape[1:], type_spec)
    )
