"""The computations that run a plan in subrounds.

Unlike the mergeable form they run no step twice, so an unseeded draw has one value.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl

from tff_xla._src.compiler import mergeable_form, placements, stages, to_computation
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler.placements import Place
from tff_xla._src.compiler.plan import Plan, Step, Var

_NOTHING_EACH = fl.FederatedType((), fl.CLIENTS)


@dataclasses.dataclass(frozen=True)
class Part:
    """Takes the pair of some of the user's own values and the variables it `reads`."""

    computation: Any
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]


class Subrounds:
    """In order: `before` once, `first` in each subround, `merge`, `after`, `last`."""

    def __init__(self, comp: Any) -> None:
        self.signature = comp.type_signature
        self.plan = plan = to_computation.plan_of(comp)
        self.state = mergeable_form.state_of(plan)
        self.merge = mergeable_form.merge_computation(plan)
        self._places = placements.of_variables(plan, self.signature.parameter)
        empty = stages.Stage((), (), (), ())
        one, two = [*stages.into_stages(plan), empty, empty][:2]
        parts = parts_of(self.signature.parameter)
        shared = fl.StructType([p for p in parts if not is_per_client(p)])
        per_client = fl.StructType(list(filter(is_per_client, parts)))
        self.has_clients = bool(len(per_client))
        # `last` may read no client's value, and must still know how many there are.
        counter = _NOTHING_EACH if self.has_clients else fl.StructType([])

        # Its result has one member for each of a context's default clients.
        self.census = to_computation.to_computation(
            Plan((), (), ()), None, _NOTHING_EACH
        )

        needed = set(plan.outputs)
        self.last = self._part(two.clients, counter, (), needed)
        self.after = self._part(two.server, fl.StructType([]), (), needed)
        needed.update(self.state)
        own = [var for var in plan.inputs if var.per_client]
        self.first = self._part(one.clients + one.aggregations, per_client, own, needed)
        own = [var for var in plan.inputs if not var.per_client]
        self.before = self._part(one.server, shared, own, needed)

    def _part(
        self,
        steps: Sequence[Step],
        type_spec: fl.Type,
        own: Sequence[Var],
        needed: set[Var],
    ) -> Part:
        """Makes a part that writes what is `needed`, and adds to that what it reads."""
        given = set(own)
        reads = tuple(var for var in plans.free_vars(steps) if var not in given)
        made = [*own, *(var for step in steps for var in step.outputs)]
        writes = tuple(var for var in made if var in needed)
        needed.update(reads)
        computation = to_computation.to_computation(
            Plan((*own, *reads), tuple(steps), writes),
            fl.StructType([type_spec, placements.struct_of(reads, self._places)]),
            placements.struct_of(writes, self._places),
        )
        return Part(computation, reads, writes)


def parts_of(type_spec: fl.Type | None) -> list[fl.Type]:
    """Lists the placed values and the unplaced atoms in a type."""
    if isinstance(type_spec, fl.StructType):
        return [part for field in type_spec for part in parts_of(field)]
    return [] if type_spec is None else [type_spec]


def is_per_client(type_spec: fl.Type) -> bool:
    """Tells whether each client has its own value of this type."""
    return Place.of(type_spec) is Place.EACH_CLIENT
