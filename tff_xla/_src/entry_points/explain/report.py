"""What `tff_xla.explain` returns, and how it is shown."""

import collections
import dataclasses
import html
import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import federated_language as fl

from tff_xla._src.compiler.planning import plan as plans
from tff_xla._src.compiler.planning.plan import Aggregate, Aggregation, Call, Step, Var
from tff_xla._src.compiler.planning.stages import Stage

Kind = Literal["summary", "server", "clients", "collective", "stepwise"]

_COLUMNS, _MOST_LINES = 76, 10
# Each box has its own fill, so that it is legible on a light page and a dark one.
_COLOURS = {
    "summary": ("#f1f3f4", "#80868b"),
    "server": ("#e3edfd", "#3b78e7"),
    "clients": ("#e2f3e6", "#2e9a4e"),
    "collective": ("#f1e6fc", "#9a55dd"),
    "stepwise": ("#fde7e4", "#d9453a"),
}
_INK, _ARROW = "#202124", "#8a8f94"
_WIDTH, _LINE, _MARGIN, _GAP, _STACK = 600, 17, 10, 24, 4


@dataclasses.dataclass(frozen=True)
class Block:
    """One box of the picture, or one paragraph of the text."""

    kind: Kind
    heading: str
    lines: Sequence[str]

    def wrapped(self) -> list[str]:
        """Returns the heading, then the lines, none wider than a box."""
        printable = (
            "".join(c if c.isprintable() else " " for c in line) for line in self.lines
        )
        wrap = textwrap.TextWrapper(_COLUMNS, subsequent_indent="  ", max_lines=8).wrap
        return [self.heading, *(row for line in printable for row in wrap(line))]


class Explanation:
    """What a call would run. It prints as text, and is a picture in a notebook.

    Attributes:
        passes: How many compiled passes there are over the clients.
        not_compiled: For each part that runs stepwise, its name and the cause.
        memory: XLA's estimate of the bytes on each device; `None` without arguments.
    """

    def __init__(self, blocks: Sequence[Block], memory: int | None) -> None:
        self._blocks, self.memory = blocks, memory
        self.passes = sum(block.kind == "clients" for block in blocks)
        self.not_compiled = [b.lines[0] for b in blocks if b.kind == "stepwise"]

    def __repr__(self) -> str:
        return "\n\n".join("\n  ".join(block.wrapped()) for block in self._blocks)

    def _repr_svg_(self) -> str:
        parts, top = [], 1
        for number, block in enumerate(self._blocks):
            if number > 1:  # The summary is no step.
                parts.append(_arrow(top - _GAP))
            box, height = _box(block, top)
            parts.append(box)
            top += height + _GAP
        width, height = _WIDTH + 2 * _STACK + 2, top - _GAP + 1
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" '
            f'height="{height}" viewBox="0 0 {width} {height}" font-size="12" '
            'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" role="img">'
            f"{''.join(parts)}</svg>"
        )


def _box(block: Block, top: int) -> tuple[str, int]:
    rows, (fill, edge) = block.wrapped(), _COLOURS[block.kind]
    height = len(rows) * _LINE + 2 * _MARGIN
    shifts = [2 * _STACK, _STACK, 0] if block.kind == "clients" else [0]
    dashes = ' stroke-dasharray="6 3"' if block.kind == "stepwise" else ""
    parts = [
        f'<rect x="{1 + shift}" y="{top + shift}" width="{_WIDTH}" height="{height}" '
        f'rx="6" fill="{fill}" stroke="{edge}" stroke-width="1.5"{dashes}/>'
        for shift in shifts
    ]
    for i, row in enumerate(rows):
        x, y = 16 + 14 * row.startswith(" "), top + _MARGIN + i * _LINE + 13
        weight = "normal" if i else "bold"
        parts.append(
            f'<text x="{x}" y="{y}" fill="{_INK}" font-weight="{weight}">'
            f"{html.escape(row.strip())}</text>"
        )
    return "".join(parts), height + shifts[0]


def _arrow(top: int) -> str:
    return (
        f'<path d="M{_WIDTH // 2} {top + 4}v{_GAP - 8}m-5 -6l5 6l5 -6" fill="none" '
        f'stroke="{_ARROW}" stroke-width="2"/>'
    )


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
        lines = [kind.format(amount(values)) for kind, values in moved.items()]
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


def amount(values: Sequence[Var]) -> str:
    """Names the type of one variable, or counts several and their bytes."""
    types = [var.type for var in values]
    if len(types) == 1:
        return str(types[0])
    if not all(isinstance(t, fl.TensorType) for t in types):
        return f"{len(types)} tensors and sequences"
    if any(t.shape is None or None in t.shape or t.dtype.kind == "U" for t in types):
        return plural(len(types), "tensor")
    total = sum(math.prod(t.shape) * t.dtype.itemsize for t in types)
    return f"{plural(len(types), 'tensor')} ({size(total)})"


def size(count: int) -> str:
    """Writes a number of bytes."""
    power = min((len(str(count)) - 1) // 3, 4)
    unit = ("B", "kB", "MB", "GB", "TB")[power]
    return f"{count / 1000**power:.{min(power, 1)}f} {unit}"


def plural(count: int, noun: str, ending: str = "s") -> str:
    return f"{count:,} {noun}{ending * (count != 1)}"
