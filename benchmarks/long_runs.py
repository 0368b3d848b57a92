"""Watches the process's memory over many rounds, and over many computations."""

import argparse
import gc
import time
from collections.abc import Callable
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import psutil

import tff_xla

MODEL = np.zeros(3, np.float32)
BATCH = (fl.TensorType(np.float32, [None, 3]), fl.TensorType(np.float32, [None]))
REPORTS = 10


def make_clients(count: int) -> list[Any]:
    """Each has 1 to 40 examples, in batches of 8."""
    rng, clients = np.random.default_rng(0), []
    for size in rng.integers(1, 41, count):
        x = rng.normal(size=(size, 3)).astype(np.float32)
        batches = np.split(x, range(8, size, 8))
        clients.append([(batch, batch.sum(1)) for batch in batches])
    return clients


def make_fed_avg(rate: float) -> Any:
    model_type, data_type = tff_xla.type_of(MODEL), fl.SequenceType(BATCH)

    @tff_xla.computation(model_type, data_type)
    def train(model: Any, batches: Any) -> Any:
        def step(model: Any, batch: Any) -> Any:
            x, y = batch
            return model - rate * jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(model)

        return batches.reduce(model, step)

    @fl.federated_computation(
        fl.FederatedType(model_type, fl.SERVER), fl.FederatedType(data_type, fl.CLIENTS)
    )
    def fed_avg(model: Any, data: Any) -> Any:
        trained = fl.federated_map(train, (fl.federated_broadcast(model), data))
        return fl.federated_mean(trained)

    return fed_avg


def rounds() -> Callable[[int], None]:
    """A round on 1 to 50 of 500 clients: in turn from a population, and as lists."""
    clients, rng = make_clients(500), np.random.default_rng(0)
    population, fed_avg, model = tff_xla.Population(clients), make_fed_avg(0.1), MODEL

    def run(number: int) -> None:
        nonlocal model
        ids = rng.choice(len(clients), rng.integers(1, 51), replace=False)
        cohort = population[ids] if number % 2 else [clients[i] for i in ids]
        model = jax.block_until_ready(fed_avg(model, cohort))

    return run


def computations() -> Callable[[int], None]:
    """A FedAvg with a learning rate of its own is made, called once and dropped."""
    clients = make_clients(4)

    def run(number: int) -> None:
        jax.block_until_ready(make_fed_avg(0.1 / number)(MODEL, clients))

    return run


PARTS = {"rounds": (rounds, 10_000), "computations": (computations, 1000)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("count", type=int, nargs="?")
    options = parser.parse_args()
    tff_xla.set_sync_local_xla_execution_context()
    start, default = PARTS[options.part]
    run, count = start(), options.count or default
    for number in range(1, count + 1):
        run(number)
        if number == 1 or number % max(count // REPORTS, 1) == 0:
            gc.collect()
            print(
                f"after {number}: {psutil.Process().memory_info().rss / 1e6:.0f} MB, "
                f"{len(gc.get_objects())} Python objects, "
                f"{len(jax.devices()[0].client.live_executables())} executables, "
                f"{time.process_time():.0f} s of CPU time",
                flush=True,
            )


if __name__ == "__main__":
    main()
