"""The computations that a mergeable context runs, to take a cohort in subrounds.

The three parts of TFF's mergeable form repeat some steps. These run no step twice, so
an unseeded random number has one value for the whole call.
"""

import dataclasses
from collections.abc import Sequence

import federated_language as fl

from tff_xla._src.compiler.planning import mergeable_form, placements, stages
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.placements import Place, parts_of
from tff_xla._src.compiler.planning.plan import Plan, Step, Var
from tff_xla._src.compiler.planning.to_computation import plan_of, to_computation

_NOTHING_EACH = fl.FederatedType((), fl.CLIENTS)


@dataclasses.dataclass(frozen=True)
class Part:
    """Takes a pair: some of the user's argument, and the variables that it `reads`."""

    computation: fl.framework.ConcreteComputation
    reads: tuple[Var, ...]
    writes: tuple[Var, ...]


class Subrounds:
    """The parts of one computation, in the order in which they run.

    `before` is the server's work. `first` runs the clients of a subround up to their
    aggregations, and `merge` combines the subrounds. `after` is the server's work on
    the aggregates, and `last` is any work of the clients that follows it.
    """

    def __init__(self, comp: fl.framework.ConcreteComputation) -> None:
        self.signature = comp.type_signature
        self.plan = plan = plan_of(comp)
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
        self.census = to_computation(Plan((), (), ()), None, _NOTHING_EACH)

        needed = set(plan.outputs)  # The parts are made from the last to the first.
        self.last = self._part(two.clients, counter, [], needed)
        self.after = self._part(two.server, fl.StructType([]), [], needed)
        needed.update(self.state)
        own = [var for var in plan.inputs if var.per_client]
        self.first = self._part(one.clients + one.aggregations, per_client, own, needed)
        own = [var for var in plan.inputs if not var.per_client]
        self.before = self._part(one.server, shared, own, needed)

    def _part(
        self, steps: Sequence[Step], own_type: fl.Type, own: list[Var], needed: set[Var]
    ) -> Part:
        """Makes a part that writes what is `needed`, and adds to that what it reads."""
        given = set(own)
        reads = tuple(var for var in plans.free_vars(steps) if var not in given)
        writes = tuple(var for var in (*own, *plans.makers(steps)) if var in needed)
        needed.update(reads)
        computation = to_computation(
            Plan((*own, *reads), tuple(steps), writes),
            fl.StructType([own_type, placements.struct_of(reads, self._places)]),
            placements.struct_of(writes, self._places),
        )
        return Part(computation, reads, writes)


def is_per_client(type_spec: fl.Type) -> bool:
    """Tells whether each client has its own value of this type."""
    return Place.of(type_spec) is Place.EACH_CLIENT
