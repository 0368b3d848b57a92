"""Splits a plan at its aggregations, so that a cohort can run in parts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import federated_language as fl
import jax.numpy as jnp
import numpy as np

from tff_xla._src import structures
from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler import to_computation
from tff_xla._src.compiler.builder import types_of
from tff_xla._src.compiler.plan import Aggregate, Aggregation, Call, Plan, Step, Var
from tff_xla._src.local_computation import LocalComputation


@dataclasses.dataclass(frozen=True)
class MergeableCompForm:
    """A computation in three parts, typed as in TFF."""

    up_to_merge: Any  # (arg) -> T@SERVER, for some of the clients.
    merge: Any  # <T,T> -> T
    after_merge: Any  # <arg,T@SERVER> -> result, or T@SERVER -> result.
    _whole: Any = dataclasses.field(repr=False)


def compile_to_mergeable_comp_form(comp: Any) -> MergeableCompForm:
    """Splits a computation at its aggregations.

    Raises:
        ValueError: if one aggregation depends on another.
    """
    plan, signature = to_computation.plan_of(comp), comp.type_signature
    state = state_of(plan)
    before = Plan(plan.inputs, plans.needed_for(plan.steps, state), state)
    state_type = fl.FederatedType(types_of(state), fl.SERVER)
    # What the merges captured is in the state, and also comes with the argument.
    aggregated = {var for step in aggregations(plan) for var in step.outputs}
    merged = tuple(v if v in aggregated else Var(v.type, False) for v in state)
    calls = [step for step in plan.steps if isinstance(step, Call)]
    after = Plan(
        plan.inputs + merged, plans.needed_for(calls, plan.outputs), plan.outputs
    )
    parameter = state_type
    if signature.parameter is not None:
        fields = [("top_level_arg", signature.parameter), ("merge_result", state_type)]
        parameter = fl.StructType(fields)
    return MergeableCompForm(
        to_computation.to_computation(before, signature.parameter, state_type),
        merge_computation(plan),
        to_computation.to_computation(after, parameter, signature.result),
        comp,
    )


def aggregations(plan: Plan) -> list[Aggregation]:
    """Lists the aggregations, which must not depend on each other."""
    found: list[Aggregation] = []
    routes: dict[Var, tuple[Step, ...]] = {}  # From an aggregation to the variable.
    for step in plan.steps:
        route = next((routes[var] for var in step.inputs if var in routes), ())
        if not isinstance(step, Call):
            found.append(step)
            if route:
                raise ValueError(_dependence(found, route))
        if route or not isinstance(step, Call):
            routes |= dict.fromkeys(step.outputs, (*route[:8], step))
    return found


def _dependence(found: list[Aggregation], route: Sequence[Any]) -> str:
    def name(step: Aggregation) -> str:
        number = found.index(step) + 1
        return f"aggregation {number}, the {step.name} of {types_of(step.members)}"

    through = " -> ".join(step.name for step in route[1:]) or "a broadcast"
    return (
        f"The computation has no mergeable form: {name(found[-1])}, depends on "
        f"{name(route[0])}, through {through}. Split it into one computation for "
        "each, or run it in a sync or async context."
    )


def state_of(plan: Plan) -> tuple[Var, ...]:
    """Lists what a part of the cohort must report, for `merge_computation`."""
    return tuple(var for step in aggregations(plan) for var in _state(step))


def _state(step: Aggregation) -> tuple[Var, ...]:
    return step.outputs + (step.merge_captured if isinstance(step, Aggregate) else ())


def merge_computation(plan: Plan) -> Any:
    """Returns `<T,T> -> T`, for the states of earlier and of later clients."""
    lefts: list[Var] = []
    rights: list[Var] = []
    calls, outputs = [], []
    for step in aggregations(plan):
        left, right = ([Var(v.type, False) for v in _state(step)] for _ in range(2))
        count = len(step.outputs)
        merged = tuple(Var(var.type, False) for var in step.outputs)
        inputs = (*left[:count], *right[:count], *left[count:])
        calls.append(Call(_merge_comp(step), inputs, merged, False))
        lefts, rights = lefts + left, rights + right
        outputs += [*merged, *left[count:]]
    state = types_of(outputs)
    merge = Plan((*lefts, *rights), tuple(calls), tuple(outputs))
    return to_computation.to_computation(merge, fl.StructType([state, state]), state)


def _concatenate(first: Any, second: Any) -> Any:
    if (
        len(first) == 0 or len(second) == 0
    ):  # With no rows, its other sizes are unknown.
        return second if len(first) == 0 else first
    return (np if structures.is_text(first) else jnp).concatenate([first, second])


_MERGES = {
    "sum": jnp.add,
    "min": jnp.minimum,
    "max": jnp.maximum,
    "stack": _concatenate,
}


def _merge_comp(step: Aggregation) -> LocalComputation:
    if isinstance(step, Aggregate):
        return step.merge
    merge: Any = _MERGES[step.kind]
    count = len(step.outputs)
    return LocalComputation(
        step.name,
        fl.FunctionType(types_of(step.outputs * 2), types_of(step.outputs)),
        lambda values: list(map(merge, values[:count], values[count:])),
    )
