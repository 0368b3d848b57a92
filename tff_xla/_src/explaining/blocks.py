"""Puts the stages of a plan into words."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

import federated_language as fl

from tff_xla._src.compiler import plan as plans
from tff_xla._src.compiler.plan import Aggregate, Aggregation, Call, Step, Var
from tff_xla._src.compiler.stages import Stage
from tff_xla._src.explaining.report import Block

_MOST_LINES = 10


def of_stage(stage: Stage, devices: int, pace: str) -> Iterator[Block]:
    """Yields the work at the server, the pass, and its collectives."""
    if work := [call for call in stage.server if call.name != "`literal`"]:
        yield Block("server", "At the server", _calls(work))
    if not (stage.clients or stage.aggregations):
        return
    read = plans.free_vars([*stage.clients, *stage.aggregations])
    shared = [var for var in read if not var.per_client]
    lines = [f"shared by all: {amount(shared)}"] if shared else []
    lines += _calls(stage.clients)
    lines += _counted(f"{s.name} of {amount(s.members)}" for s in stage.aggregations)
    if stage.kept:
        lines.append(f"stored for each client: {amount(stage.kept)}")
    yield Block("clients", f"A pass over the clients{pace}", lines)
    if devices > 1 and stage.aggregations:
        moved = collections.defaultdict[str, list[Var]](list)
        for step in stage.aggregations:
            own = step.outputs if isinstance(step, Aggregate) else step.members
            moved[_collective(step)] += own
        lines = [kind.format(amount(atoms)) for kind, atoms in moved.items()]
        yield Block("collective", f"Collectives over {devices} devices", lines)


def of_stepwise(step: Step, cause: str) -> Block:
    """Returns the block of a step that is not compiled."""
    where = "client by client" if plans.involves_clients(step) else "at the server"
    return Block("stepwise", f"Not compiled: runs {where}", [f"{step.name}: {cause}"])


def _collective(step: Aggregation) -> str:
    if isinstance(step, Aggregate):
        return "all-gather of {} from each device, then their merge"
    if step.kind == "stack":
        return "all-gather of {} from each client"
    return f"all-reduce ({step.kind}) of {{}}"


def _calls(calls: Sequence[Call]) -> list[str]:
    return _counted(f"{call.name} gives {amount(call.outputs)}" for call in calls)


def _counted(lines: Iterable[str]) -> list[str]:
    counts = collections.Counter(lines)
    shown = [line + f", {n} times" * (n > 1) for line, n in counts.items()]
    if rest := sum(list(counts.values())[_MOST_LINES:]):
        return [*shown[:_MOST_LINES], f"and {plural(rest, 'more step')}"]
    return shown


def amount(atoms: Sequence[Var]) -> str:
    """Names the type of one atom, or counts several and their bytes."""
    types = [var.type for var in atoms]
    if len(types) == 1:
        return str(types[0])
    tensors = [spec for spec in types if isinstance(spec, fl.TensorType)]
    if len(tensors) < len(types):
        return f"{len(types)} tensors and sequences"
    if any(t.shape is None or None in t.shape or t.dtype.kind == "U" for t in tensors):
        return plural(len(types), "tensor")
    total = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in tensors)
    return f"{plural(len(types), 'tensor')} ({size(total)})"


def size(count: int) -> str:
    """Writes a number of bytes."""
    power = min((len(str(count)) - 1) // 3, 4)
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    return f"{count / 1000**power:.{min(power, 1)}f} {unit}"


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"
