"""The plan: what is left of a computation without lambdas, blocks and structs."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal

import federated_language as fl

from tff_xla._src.frontends.local_computation import LocalComputation

ReduceKind = Literal["sum", "min", "max", "stack"]


@dataclasses.dataclass(frozen=True, eq=False)
class Var:
    """One tensor or sequence. Unless it is per client, all places share one value."""

    type: fl.Type
    per_client: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """Runs a local computation, once or on each client."""

    local_comp: LocalComputation
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]
    per_client: bool

    @property
    def name(self) -> str:
        return self.local_comp.name

    @property
    def local_comps(self) -> tuple[LocalComputation, ...]:
        return (self.local_comp,)


@dataclasses.dataclass(frozen=True, eq=False)
class Reduce:
    """Combines each input over the clients."""

    kind: ReduceKind
    inputs: tuple[Var, ...]
    outputs: tuple[Var, ...]

    @property
    def name(self) -> str:
        return f"`federated_{self.kind}`"

    @property
    def members(self) -> tuple[Var, ...]:
        return self.inputs

    local_comps = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Aggregate:
    """Folds the clients' members in order, as `federated_aggregate` does."""

    accumulate: LocalComputation  # Takes the state, the members, and what it captured.
    merge: LocalComputation  # Takes two states, and what it captured.
    members: tuple[Var, ...]
    zero: tuple[Var, ...]
    accumulate_captured: tuple[Var, ...]
    merge_captured: tuple[Var, ...]
    outputs: tuple[Var, ...]

    name = "`federated_aggregate`"

    @property
    def inputs(self) -> tuple[Var, ...]:
        return self.members + self.zero + self.accumulate_captured + self.merge_captured

    @property
    def local_comps(self) -> tuple[LocalComputation, ...]:
        return (self.accumulate, self.merge)


Aggregation = Reduce | Aggregate
Step = Call | Aggregation


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """Steps in an order in which they can run."""

    inputs: tuple[Var, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Var, ...]


def involves_clients(step: Step) -> bool:
    """Tells whether the step is part of a pass over the clients."""
    return not isinstance(step, Call) or step.per_client


def makers(steps: Iterable[Step]) -> dict[Var, Step]:
    """Maps each variable that the steps make to the step that makes it."""
    return {var: step for step in steps for var in step.outputs}


def needed_for(steps: Sequence[Step], outputs: Iterable[Var]) -> tuple[Step, ...]:
    """Drops the steps that `outputs` do not depend on."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return tuple(reversed(kept))


def free_vars(steps: Sequence[Step], outputs: Iterable[Var] = ()) -> tuple[Var, ...]:
    """Lists what the steps and outputs read, and the steps do not make."""
    made = makers(steps)
    read = [*(var for step in steps for var in step.inputs), *outputs]
    return tuple(dict.fromkeys(var for var in read if var not in made))
