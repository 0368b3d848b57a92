"""Runs that an earlier release stored: `python stored.py DIRECTORY` with that release.

The files in `data/stored_2` are from commit e4453cd. Never write them again.
"""

import pathlib
import pickle
import sys

import jax.numpy as jnp
import numpy as np
import optax

import tff_xla
from tff_xla import learning

CLIENTS = {i: np.float32([i, 2 * i]) for i in range(12)}
NOISE, DELTA = 1.1, 1e-5
AGGREGATORS = {
    "adaptive": lambda: learning.clip(
        9.0, learning.private_mean(NOISE, 0.5, 3, quantile=0.5, count_stddev=2)
    ),
    "ftrl": lambda: learning.private_ftrl(NOISE, 0.5, 3, population_size=12),
    "narrow": learning.mean,
}


def process(name):
    start = jnp.ones(2, jnp.bfloat16 if name == "narrow" else jnp.float32)
    model = learning.Model(lambda w, x: (w.sum() - x) ** 2, start, [0.0])
    aggregator = AGGREGATORS[name]()
    return learning.fed_avg(
        model, optax.sgd(0.1), optax.adam(0.1), batch_size=1, aggregator=aggregator
    )


def train(name, rounds, **options):
    if name == "narrow":  # That release could write this metric, but not read it.
        options["evaluate"] = lambda _: {"by_client": {i: i / 2 for i in CLIENTS}}
    else:
        options.setdefault("delta", DELTA)
    options |= {"rounds": rounds, "cohort_size": 3, "progress": False}
    return learning.train(process(name), CLIENTS, **options)


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    for name in AGGREGATORS:
        folder = pathlib.Path(sys.argv[1]) / name
        result = train(name, 6, checkpoints=folder)
        folder.with_suffix(".pickle").write_bytes(pickle.dumps(result))
