"""Runs TFF's tutorials and baselines on native and on the bridge, round by round."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tff_xla_bridge

from benchmarks.tff_programs import baselines, databases, tutorials
from benchmarks.tff_programs.program import Program

PROGRAMS = {p.__name__: p for p in (*baselines.PROGRAMS, *tutorials.PROGRAMS)}
_HEADER = """\
| Program | Native's round | Speed-up | First call, native and bridge \
| First three rounds | `initialize` | Rounds that compiled | Difference |
| --- | --- | --- | --- | --- | --- | --- | --- |"""


@dataclasses.dataclass
class Runtime:
    """A context, and the seconds of each call that it has run."""

    context: Any
    seconds: list[float] = dataclasses.field(default_factory=list)
    compiles: list[bool] = dataclasses.field(default_factory=list)

    def call(self, fn: Callable[..., Any], *args: Any) -> Any:
        stack = tff.framework.get_context_stack()
        # The worker's output comes through `sys.stderr`.
        with tempfile.TemporaryFile("w+") as log:
            with stack.install(self.context), contextlib.redirect_stderr(log):
                start = time.perf_counter()
                result = fn(*args)
                self.seconds.append(time.perf_counter() - start)
            log.seek(0)
            self.compiles.append("Finished XLA compilation" in log.read())
        return result


def difference(got: Any, expected: Any) -> float:
    """Returns the largest difference, as a share of its tensor's largest value."""
    worst = 0.0
    tf.nest.assert_same_structure(got, expected)
    for pair in zip(tf.nest.flatten(got), tf.nest.flatten(expected)):
        a, b = map(np.asarray, pair)
        if a.shape != b.shape or b.dtype.kind != "f":
            worst = max(worst, 0.0 if np.array_equal(a, b) else np.inf)
        elif b.size:
            share = np.abs(a - b).max() / (np.abs(b).max() or 1)
            worst = max(worst, np.inf if np.isnan(share) else share)
    return worst


def compare(program: Program, rounds: int, compared: int) -> tuple[str, float, bool]:
    """Returns a row of the table, the speed-up, and whether the answers agree."""
    native = Runtime(tff.backends.native.create_sync_local_cpp_execution_context())
    bridge = Runtime(tff_xla_bridge.create_sync_local_cpp_execution_context())
    start = tff.tensorflow.computation(lambda x: x + 1, np.int32)
    for runtime in native, bridge:
        runtime.call(start, 0)  # Each has a process to start.
        state = runtime.call(program.initialize or (lambda: None))
    rng, worst = np.random.default_rng(0), 0.0
    tf.random.set_seed(0)  # Each dataset gets a new order, and both runtimes that one.
    for number in range(rounds):
        ids = rng.choice(databases.CLIENTS, program.cohort, replace=False)
        cohort = [program.client(str(i)) for i in ids]
        # Both start each round from one state, since training amplifies rounding.
        following, answer = bridge.call(program.next, state, cohort)
        if number < compared:
            expected = native.call(program.next, state, cohort)[1]
            worst = max(worst, difference(answer, expected))
        state = following
    tf.random.set_seed(None)
    theirs, ours = native.seconds, bridge.seconds
    speed_up = statistics.median(a / b for a, b in zip(theirs[3:], ours[3:]))
    cells = [
        f"{statistics.median(theirs[3:]):.2f} s",
        f"{speed_up:.1f}",
        f"{theirs[2]:.1f} s, {ours[2]:.1f} s",
        f"{sum(theirs[2:5]):.1f} s, {sum(ours[2:5]):.1f} s" if compared > 2 else "",
        f"{theirs[1]:.2f} s, {ours[1]:.2f} s" if program.initialize else "",
        f"{sum(bridge.compiles[2:])} of {rounds}",
        f"{worst:.0e}" if worst else "0",
    ]
    return " | ".join(cells), speed_up, worst <= program.tolerance


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.tff_programs", None, __doc__)
    add = parser.add_argument
    add("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    add("--rounds", type=int, default=50, help="on the bridge (default: 50)")
    add("--compared", type=int, default=10, help="also on native (default: 10)")
    args = parser.parse_args()
    if min(args.rounds, args.compared) < 2:
        parser.error("--rounds and --compared must be at least 2")
    os.environ["JAX_LOG_COMPILES"] = "1"
    tf.config.set_visible_devices([], "GPU")  # It is the worker's.
    print(_HEADER)
    speed_ups, wrong = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.programs:
            program = PROGRAMS[name](pathlib.Path(folder))
            row, speed_up, agrees = compare(program, args.rounds, args.compared)
            print(f"| `{name}` | {row} |", flush=True)
            speed_ups.append(speed_up)
            wrong += [] if agrees else [name]
    print(
        f"\nThe geometric mean speed-up is {statistics.geometric_mean(speed_ups):.1f}."
    )
    if wrong:
        raise SystemExit(f"These differ from native: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
