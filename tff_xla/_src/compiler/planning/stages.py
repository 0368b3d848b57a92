"""Cuts a plan into parts that run one after another."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Sequence

from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.plan import Aggregation, Call, Plan, Step, Var


@dataclasses.dataclass(frozen=True)
class Stage:
    """Work at the server, then one pass over the clients."""

    server: tuple[Call, ...]
    clients: tuple[Call, ...]
    aggregations: tuple[Aggregation, ...]
    kept: tuple[Var, ...]  # Client values that outlive the pass.


def into_stages(plan: Plan) -> list[Stage]:
    """Lets all aggregations that do not depend on each other share one pass."""
    levels = _levels(plan, lambda step: not isinstance(step, Call))
    return [
        Stage(
            server=tuple(s for s in steps if isinstance(s, Call) and not s.per_client),
            clients=tuple(s for s in steps if isinstance(s, Call) and s.per_client),
            aggregations=tuple(s for s in steps if not isinstance(s, Call)),
            kept=tuple(var for var in later if var.per_client),
        )
        for steps, later in zip(levels, _outputs(levels, plan), strict=True)
    ]


def around(plan: Plan, apart: Collection[Step]) -> list[Plan | Step]:
    """Lists the steps in `apart`, with the rest in as few plans as possible."""
    groups: list[list[Step]] = []
    for steps in _levels(plan, apart.__contains__):
        groups.append([step for step in steps if step not in apart])
        groups += [[step] for step in steps if step in apart]
    groups = list(filter(None, groups))
    return [
        steps[0]
        if steps[0] in apart
        else Plan(plans.free_vars(steps), (*steps,), later)
        for steps, later in zip(groups, _outputs(groups, plan), strict=True)
    ]


def _levels(plan: Plan, ends_level: Callable[[Step], bool]) -> list[list[Step]]:
    """Groups the steps. What reads a step that `ends_level` is in a later group."""
    ready: dict[Var, int] = collections.defaultdict(int)
    level: dict[Step, int] = {}
    for step in plan.steps:
        level[step] = max((ready[var] for var in step.inputs), default=0)
        ready.update(dict.fromkeys(step.outputs, level[step] + ends_level(step)))
    # Client work waits until it is needed, so that its results need not be stored.
    first_use: dict[Var, int] = {}
    for step in reversed(plan.steps):
        if isinstance(step, Call) and step.per_client and not ends_level(step):
            uses = [first_use[var] for var in step.outputs if var in first_use]
            level[step] = min(uses, default=level[step])
        for var in step.inputs:
            first_use[var] = min(level[step], first_use.get(var, level[step]))
    levels: list[list[Step]] = [[] for _ in range(max(level.values(), default=-1) + 1)]
    for step in plan.steps:
        levels[level[step]].append(step)
    return levels


def _outputs(groups: Sequence[Sequence[Step]], plan: Plan) -> list[tuple[Var, ...]]:
    """Lists, for each group, what it makes that a later one or the result needs."""
    needed, outputs = set(plan.outputs), []
    for steps in reversed(groups):
        outputs.append(tuple(v for step in steps for v in step.outputs if v in needed))
        needed.update(var for step in steps for var in step.inputs)
    return outputs[::-1]
