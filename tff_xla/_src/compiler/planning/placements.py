"""Works out where each variable of a plan lives, in the terms of `fl`'s types.

A plan knows only whether a variable differs between the clients. To write it back as a
computation, each variable needs a placement again.
"""

import enum
from collections.abc import Iterable

import federated_language as fl

from tff_xla._src.compiler.planning.plan import Call, Plan, Var
from tff_xla._src.values import structures


class Place(enum.IntEnum):
    """A value can move to any place with a higher number."""

    UNPLACED = 0
    SERVER = 1
    ALL_CLIENTS = 2
    EACH_CLIENT = 3

    @classmethod
    def of(cls, type_spec: fl.Type) -> "Place":
        if not isinstance(type_spec, fl.FederatedType):
            return cls.UNPLACED
        if type_spec.placement is fl.SERVER:
            return cls.SERVER
        return cls.ALL_CLIENTS if type_spec.all_equal else cls.EACH_CLIENT

    def holding(self, member: fl.Type) -> fl.Type:
        """Returns the type of a `member` that is here."""
        if self is Place.UNPLACED:
            return member
        placement = fl.SERVER if self is Place.SERVER else fl.CLIENTS
        return fl.FederatedType(member, placement, self is not Place.EACH_CLIENT)


Places = dict[Var, Place]


def of_variables(plan: Plan, parameter: fl.Type | None) -> Places:
    """Gives each variable the lowest place that its inputs allow."""
    given = [Place.of(p) for p in parts_of(parameter) for _ in structures.flat_types(p)]
    places = dict(zip(plan.inputs, given, strict=True))
    for step in plan.steps:
        if not isinstance(step, Call):
            place = Place.SERVER
        elif step.per_client:
            place = Place.EACH_CLIENT
        else:
            place = max((places[var] for var in step.inputs), default=Place.UNPLACED)
        places |= dict.fromkeys(step.outputs, place)
    return places


def struct_of(variables: Iterable[Var], places: Places) -> fl.StructType:
    """Returns the flat struct of the variables, each in its place."""
    return fl.StructType([places[var].holding(var.type) for var in variables])


def parts_of(type_spec: fl.Type | None) -> list[fl.Type]:
    """Lists the placed values, and the unplaced tensors and sequences, in a type."""
    if isinstance(type_spec, fl.StructType):
        return [part for field in type_spec for part in parts_of(field)]
    return [] if type_spec is None else [type_spec]
