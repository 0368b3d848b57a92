"""A run that kills itself: `python -m tests.learning.killed DIRECTORY WHEN`."""

import functools
import os
import re
import signal
import sys

import jax
import optax

from tests import ways
from tests.learning import regression
from tff_xla import learning


@functools.cache
def process():
    """It has state at the clients, in the optimizer and in the aggregator, and keys."""
    return learning.scaffold(
        regression.model(),
        optax.sgd(0.1),
        optax.adam(0.1),
        population_size=5,
        batch_size=2,
        aggregator=learning.adaptive_clip(0.1),
    )


def train(directory, **changes):
    settings = {"rounds": 7, "cohort_size": 2, "seed": 3, "checkpoint_every": 2}
    return learning.train(
        process(),
        regression.population(),
        checkpoints=directory,
        progress=False,
        **settings | changes,
    )


def main(directory, when):
    def between_checkpoints(state):
        if when == "between" and state.round == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return {}

    def while_writing(event, arguments):
        # Orbax is then in the middle of the arrays.
        if event == "open" and re.search(
            "round_6.*arrays.*_METADATA", str(arguments[0])
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(while_writing)
    jax.config.update("jax_num_cpu_devices", 8)
    with ways.compiled():
        train(directory, evaluate=between_checkpoints, evaluate_every=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
