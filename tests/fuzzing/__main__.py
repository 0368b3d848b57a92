"""Tries the mutants with some seeds, under caps on memory and CPU time."""

import argparse
import collections
import faulthandler
import random
import resource
import signal
import sys
import traceback

from tests.fuzzing.targets import TARGETS

_MEMORY = 8 * 2**30  # Of writable address space, which threads and XLA use up too.
_SECONDS = 10


class TooSlow(BaseException):
    """No handler of errors may swallow it."""


def _interrupt(*_):
    raise TooSlow


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="one more than the last seed")
    options = parser.parse_args()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    signal.signal(signal.SIGPROF, _interrupt)
    outcomes = collections.Counter()
    for seed in range(options.start, options.stop):
        print(
            seed, end="\r", file=sys.stderr
        )  # After a crash, the last seed caused it.
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        try:
            accepted = TARGETS[options.target](random.Random(seed))
            outcomes["accepted" if accepted else "refused"] += 1
        except (Exception, TooSlow) as error:
            outcomes["findings"] += 1
            last = traceback.extract_tb(error.__traceback__)[-1]
            print(f"{seed}: {last.filename}:{last.lineno}: {error!r:.200}", flush=True)
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(dict(outcomes))
    sys.exit(outcomes["findings"] > 0)


if __name__ == "__main__":
    main()
