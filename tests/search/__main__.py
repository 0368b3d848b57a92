"""Compares random programs with eager JAX, TensorFlow or PyTorch, client by client."""

import argparse
import collections
import contextlib
import importlib
import itertools
import math
import os
import sys
import time

from tests.search import programs, searching
from tff_xla._src.passes import targets


def _options():
    parser = argparse.ArgumentParser("python -m tests.search", description=__doc__)
    add = parser.add_argument
    add("kind", nargs="?", default="jax", choices=programs.KINDS)
    add("--programs", type=int, help="how many to run; 200 without --minutes")
    add("--minutes", type=float, help="how long to run")
    add("--seed", type=int, default=0, help="another seed gives other programs")
    add("--first", type=int, default=1, help="the number of the first program")
    add("--keep-going", action="store_true", help="go on after a disagreement")
    add(
        "--shrink",
        type=float,
        metavar="SECONDS",
        help="the time to simplify each failing program; 120, or 0 with --keep-going",
    )
    options = parser.parse_args()
    if options.programs is None and options.minutes is None:
        options.programs = 200
    if options.shrink is None:
        options.shrink = 0 if options.keep_going else 120
    return options


def _numbers(options):
    end = time.monotonic() + 60 * (options.minutes or math.inf)
    for number in itertools.islice(itertools.count(options.first), options.programs):
        yield number
        if time.monotonic() > end:
            return


def _report(number, program, verdict):
    details = "".join(f"# {line}\n" for line in verdict.details.splitlines())
    print(f"\n# Program {number}: {verdict.finding}\n{details}{program.reproduction()}")


def _summary(counts):
    return (
        f"{counts['programs']} programs, {counts['disagreed']} disagreed, "
        f"{counts['stepwise']} ran partly stepwise"
    )


def main():
    options, counts = _options(), collections.Counter()
    sys.stdout.reconfigure(line_buffering=True)
    strategy = importlib.import_module(programs.KINDS[options.kind]).programs()
    with (
        contextlib.closing(searching.Judge()) as judge,
        contextlib.suppress(KeyboardInterrupt),
    ):
        for number in _numbers(options):
            seed = f"{options.seed}/{number}"
            program = searching.draw(strategy, seed)
            verdict = judge(program)
            counts["programs"] += 1
            counts.update(verdict.passes)
            if verdict.stepwise:
                counts["stepwise"] += 1
                print(f"# Program {number} ran stepwise: {verdict.stepwise!r:.300}")
            if verdict.finding:
                counts["disagreed"] += 1
                if options.shrink:
                    print(f"# Shrinking program {number}: {verdict.finding}")
                    program, verdict = searching.shrink(
                        strategy, seed, verdict, judge, options.shrink
                    )
                _report(number, program, verdict)
                if not options.keep_going:
                    break
            if counts["programs"] % 25 == 0:
                print(f"# So far: {_summary(counts)}")
    changed = ", ".join(f"{name} {counts[name]}" for name in targets.NAMES)
    print(f"# Programs that each pass changed: {changed}.")
    print(f"# {_summary(counts)}, in {sum(os.times()[:4]):.0f} s of CPU time.")
    sys.exit(counts["disagreed"] > 0)


if __name__ == "__main__":
    main()
