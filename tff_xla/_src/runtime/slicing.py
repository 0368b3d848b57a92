"""Cuts an argument into runs of clients, without reading any client's data."""

import itertools
from typing import Any

import federated_language as fl
import jax
import numpy as np
from federated_language.common_libs import structure

from tff_xla._src import structures
from tff_xla._src.compiler import subrounds
from tff_xla._src.runtime import arguments, population, results, splitting

_SLICEABLE = (np.ndarray, jax.Array, population.Cohort, results.ClientValues)


class ClientParts:
    """The values at the clients in an argument."""

    def __init__(self) -> None:
        self.count: int | None = None
        self.values: list[Any] = []

    def add(self, value: Any, member: fl.Type) -> Any:
        """Returns a value that can be sliced, or a `Struct` of them."""
        if isinstance(member, fl.StructType) and arguments.is_struct_of_stacks(
            value, member
        ):
            return self._add_fields(value, member)
        if isinstance(value, population.Population):
            value = value[:]
        if not isinstance(value, _SLICEABLE) or getattr(value, "shape", None) == ():
            value = splitting.as_list(
                value, fl.FederatedType(member, fl.CLIENTS), keep=lambda x: x
            )
        self.count = arguments.agreed(self.count, len(value))
        return value

    def _add_fields(self, value: Any, spec: fl.Type) -> Any:
        if isinstance(value, arguments.WHOLE) or not isinstance(spec, fl.StructType):
            return self.add(value, spec)
        pairs = zip(spec.items(), structures.fields(value, spec), strict=True)
        return structure.Struct([(n, self._add_fields(x, t)) for (n, t), x in pairs])

    def spans(self, most: int) -> list[range]:
        """Returns runs of nearly equal size: at least one, and no spare empty ones."""
        count = self.count or 0
        parts = max(min(most, count), 1)
        ends = [count * i // parts for i in range(parts + 1)]
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def select(self, span: range) -> list[Any]:
        """Returns the values for some of the clients."""
        return [_select(value, span) for value in self.values]


def _select(value: Any, span: range) -> Any:
    if isinstance(value, structure.Struct):
        fields = structure.to_elements(value)
        return structure.Struct([(name, _select(x, span)) for name, x in fields])
    return value[span.start : span.stop]


def divide(argument: Any, spec: fl.Type | None) -> tuple[list[Any], ClientParts]:
    """Returns the parts of an argument that all clients share, and the others."""
    shared, cohort = [], ClientParts()

    def sort(value: Any, part: fl.Type) -> None:
        if subrounds.is_per_client(part):
            cohort.values.append(cohort.add(value, part.member))
        else:
            shared.append(value)

    if spec is not None:
        with structures.inside("argument"):
            structures.flatten(argument, spec, sort)
    return shared, cohort
