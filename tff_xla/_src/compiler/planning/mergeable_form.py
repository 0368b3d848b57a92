"""Splits a plan at its aggregations, so that a cohort can run in parts."""

import dataclasses
from collections.abc import Callable, Sequence

import federated_language as fl
import jax.numpy as jnp
import numpy as np
from federated_language.framework import ConcreteComputation

from tff_xla._src.base.types import Array
from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning import reductions
from tff_xla._src.compiler.planning.builder import types_of
from tff_xla._src.compiler.planning.plan import (
    Aggregate,
    Aggregation,
    Call,
    Plan,
    Step,
    Var,
)
from tff_xla._src.compiler.planning.to_computation import plan_of, to_computation
from tff_xla._src.frontends.local_computation import LocalComputation
from tff_xla._src.values import structures


@dataclasses.dataclass(frozen=True)
class MergeableCompForm:
    """A computation in three parts, typed as in TFF."""

    up_to_merge: ConcreteComputation  # (arg) -> T@SERVER, for some of the clients.
    merge: ConcreteComputation  # <T,T> -> T
    after_merge: ConcreteComputation  # <arg,T@SERVER> -> result, or T@SERVER -> result.
    _whole: ConcreteComputation = dataclasses.field(repr=False)


def compile_to_mergeable_comp_form(comp: ConcreteComputation) -> MergeableCompForm:
    """Splits a computation at its aggregations, so that a cohort can run in parts.

    Args:
        comp: A federated computation.

    Returns:
        Its three parts. `up_to_merge` takes the argument with some of the clients, and
        returns their partial aggregates. `merge` combines two of those. `after_merge`
        takes the argument and the merged aggregates, and returns the result. A
        mergeable context can run the form in place of `comp`.

    Raises:
        ValueError: If one aggregation depends on another.

    Examples:
        >>> @fl.federated_computation(fl.FederatedType(np.int32, fl.CLIENTS))
        ... def total(x):
        ...     return fl.federated_sum(x)
        >>> form = tff_xla.native.compile_to_mergeable_comp_form(total)
        >>> merged = form.merge(form.up_to_merge([1, 2]), form.up_to_merge([3]))
        >>> print(form.after_merge([1, 2, 3], merged))
        6
    """
    plan, signature = plan_of(comp), comp.type_signature
    state = state_of(plan)
    before = Plan(plan.inputs, plans.needed_for(plan.steps, state), state)
    state_type = fl.FederatedType(types_of(state), fl.SERVER)
    # What the merges captured is in the state, and also comes with the argument.
    aggregated = plans.makers(aggregations(plan))
    merged = tuple(v if v in aggregated else Var(v.type, False) for v in state)
    calls = [step for step in plan.steps if isinstance(step, Call)]
    steps = plans.needed_for(calls, plan.outputs)
    after = Plan(plan.inputs + merged, steps, plan.outputs)
    parameter = state_type
    if signature.parameter is not None:
        fields = [("top_level_arg", signature.parameter), ("merge_result", state_type)]
        parameter = fl.StructType(fields)
    return MergeableCompForm(
        to_computation(before, signature.parameter, state_type),
        merge_computation(plan),
        to_computation(after, parameter, signature.result),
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


def _dependence(found: list[Aggregation], route: Sequence[Step]) -> str:
    def name(step: Step) -> str:
        assert not isinstance(step, Call)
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


def merge_computation(plan: Plan) -> ConcreteComputation:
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
    return to_computation(merge, fl.StructType([state, state]), state)


def _concatenate(first: Array, second: Array) -> Array:
    if len(first) == 0 or len(second) == 0:  # With no rows, other sizes are unknown.
        return second if len(first) == 0 else first
    return (np if structures.is_text(first) else jnp).concatenate([first, second])


def _merge_comp(step: Aggregation) -> LocalComputation:
    if isinstance(step, Aggregate):
        return step.merge
    merge: Callable[..., Array]
    merge = _concatenate if step.kind == "stack" else reductions.OPS[step.kind]
    count = len(step.outputs)
    return LocalComputation(
        step.name,
        fl.FunctionType(types_of(step.outputs * 2), types_of(step.outputs)),
        lambda values: list(map(merge, values[:count], values[count:])),
    )
