"""Prints where the rounds of a job or a workload spend their time in tff_xla."""

import argparse
import collections
import pathlib
import re
import tempfile
from collections.abc import Iterator

import jax

from benchmarks import tables
from benchmarks.child import Contestant
from benchmarks.field_workloads import JOBS
from benchmarks.systems import LEARNING, SYSTEMS
from benchmarks.workloads import WORKLOADS

Operation = tuple[str, str]  # Its kind and its shapes.

_INSTRUCTION = re.compile(r"%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)\)(.*)")
# The time of the first three is that of the operations that they run.
_NO_WORK = ("while", "conditional", "call", "parameter", "tuple", "get-tuple-element")


def operations(hlo: str) -> Iterator[tuple[str, Operation]]:
    """Yields the name of each instruction that does work itself, and what it is."""
    instructions = _INSTRUCTION.findall(hlo)
    shapes = {
        name: re.sub(r"\{.*?\}|/\*.*?\*/|f32", "", shape)
        for name, shape, *_ in instructions
    }
    for name, _, opcode, operands, attributes in instructions:
        # A small call is compiled whole, and has no events inside.
        if opcode in _NO_WORK and "xla_cpu_small_call" not in attributes:
            continue
        target = re.search(r'custom_call_target="(.*?)"', attributes)
        kind = target[1] if target else re.sub(r"\.\d+|\.clone", "", name)
        inputs = [shapes.get(n, "?") for n in re.findall(r"%([\w.-]+)", operands)]
        arrays = [shape for shape in inputs if not shape.endswith("[]")]
        listed = " ".join(arrays[:4] + ["..."] * (len(arrays) > 4))
        yield name, (kind, f"{listed} -> {shapes[name]}")


def _events(folder: str) -> Iterator[tuple[Operation, float]]:
    """Yields each operation that the trace in `folder` has, and its seconds."""
    known = collections.defaultdict(set)  # Several programs may have one name.
    for executable in jax.devices()[0].client.live_executables():
        for module in executable.hlo_modules():
            for name, operation in operations(module.to_string()):
                known[module.name, name].add(operation)
    (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    for event in (e for plane in planes for line in plane.lines for e in line.events):
        if found := known.get((dict(event.stats).get("hlo_module"), event.name)):
            kind, shapes = (" or ".join(sorted({*x})) for x in zip(*found, strict=True))
            yield (kind, shapes), event.duration_ns / 1e9


def profile(name: str, rounds: int, rows: int) -> str:
    contestant = Contestant()
    if name in JOBS:
        contestant.set_up(LEARNING, JOBS[name])
    else:
        contestant.set_up(SYSTEMS["population"], WORKLOADS[name])
    contestant.run_rounds(range(rounds))  # These cohorts now need no compilation.
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    kinds, shaped = collections.Counter(), collections.Counter()
    calls = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            wall = sum(contestant.run_rounds(range(rounds)))
        for operation, seconds in _events(folder):
            for spent, key in (kinds, operation[:1]), (shaped, operation):
                spent[key] += seconds
                calls[key] += 1
    available = wall * jax.device_count()

    def table(spent: collections.Counter) -> str:
        return tables.table(
            [
                {
                    "Share": f"{seconds / available:.1%}",
                    "Calls a round": f"{calls[key] / rounds:,.0f}",
                    "A call": f"{seconds / calls[key] * 1e6:,.0f} µs",
                    "Operation": f"`{' '.join(key)}`",
                }
                for key, seconds in spent.most_common(rows)
            ]
        )

    heading = (
        f"## `{name}`\n\nA round takes {wall / rounds * 1e3:,.1f} ms, and "
        f"{kinds.total() / available:.0%} of the devices' time is in operations."
    )
    return "\n\n".join([heading, table(kinds), table(shaped)]) + "\n"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.profiles", description=__doc__
    )
    add = parser.add_argument
    add("names", nargs="+", choices=WORKLOADS | JOBS, help="`cnn` is the job")
    add("--rounds", type=int, default=2, help="how many to trace (default: 2)")
    add("--rows", type=int, default=15, help="of each table (default: 15)")
    args = parser.parse_args(argv)
    if min(args.rounds, args.rows) <= 0:
        parser.error("--rounds and --rows must be positive")
    for name in args.names:
        print(profile(name, args.rounds, args.rows), flush=True)


if __name__ == "__main__":
    main()
