"""Quantiles of the clients' numbers, by bisection. The server sees only counts.

Each round asks how many numbers lie at or below a guess. Aggarwal, Mishra and Pinkas,
"Secure Computation of the kth-Ranked Element", 2004, search so among several parties.
"""

from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla

NUMBERS = fl.SequenceType(np.float32)


@tff_xla.computation
def count(numbers: Any, limits: jax.Array) -> tuple[jax.Array, jax.Array]:
    zeros = jnp.zeros(limits.shape, np.int32)
    return numbers.reduce(zeros, lambda below, x: below + (x <= limits)), numbers.length


def quantiles(
    clients: Any, shares: list[float], low: float, high: float, rounds: int = 24
) -> np.ndarray:
    """Returns the least numbers with these shares of all numbers at or below them."""

    @fl.federated_computation(
        fl.FederatedType(NUMBERS, fl.CLIENTS),
        fl.FederatedType((np.float32, [len(shares)]), fl.SERVER),
    )
    def counts(numbers: fl.Value, limits: fl.Value) -> fl.Value:
        return fl.federated_sum(
            fl.federated_map(count, (numbers, fl.federated_broadcast(limits)))
        )

    def reached(limits: np.ndarray) -> np.ndarray:
        below, total = counts(clients, limits)
        return np.asarray(below) >= np.array(shares) * int(total)

    lows, highs = np.full(len(shares), low), np.full(len(shares), high)
    if reached(lows - (high - low) / 2**rounds).any() or not reached(highs).all():
        raise ValueError("Each quantile must lie between `low` and `high`.")
    for _ in range(rounds):
        middles = (lows + highs) / 2
        enough = reached(middles)
        lows, highs = np.where(enough, lows, middles), np.where(enough, middles, highs)
    return highs


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    rng = np.random.default_rng(0)
    times = tff_xla.Population(
        list(rng.lognormal(size=n)) for n in rng.integers(1, 50, 200)
    )
    print("The median, and the 90th percentile:", quantiles(times, [0.5, 0.9], 0, 100))
