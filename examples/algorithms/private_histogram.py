"""A histogram with differential privacy for whole clients, by the Gaussian mechanism.

Dwork and Roth, "The Algorithmic Foundations of Differential Privacy", 2014, appendix A.
"""

import secrets
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla import learning


def private_histogram(
    bins: int, clip_norm: float, noise_multiplier: float
) -> fl.Computation:
    """Returns a computation from the clients' bin numbers and a seed to the counts."""
    numbers_type = fl.SequenceType(np.int32)

    @tff_xla.computation(numbers_type)
    def count(numbers: Any) -> jax.Array:
        own = numbers.reduce(jnp.zeros(bins), lambda counts, x: counts.at[x].add(1))
        return own / jnp.maximum(jnp.linalg.norm(own) / clip_norm, 1)

    @tff_xla.computation
    def add_noise(total: jax.Array, seed: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.key(seed), total.shape)
        return total + noise_multiplier * clip_norm * noise

    @fl.federated_computation(
        fl.FederatedType(numbers_type, fl.CLIENTS),
        fl.FederatedType(np.uint32, fl.SERVER),
    )
    def histogram(numbers: fl.Value, seed: fl.Value) -> fl.Value:
        total = fl.federated_sum(fl.federated_map(count, numbers))
        return fl.federated_map(add_noise, (total, seed))

    return histogram


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    rng = np.random.default_rng(0)
    clients = [list(rng.binomial(7, 0.4, n)) for n in rng.integers(1, 6, 2000)]
    once = {"rounds": 1, "cohort_size": 2000, "population_size": 2000}
    multiplier = learning.noise_multiplier(epsilon=1.0, delta=1e-6, **once)
    seed = secrets.randbits(32)  # Whoever knows it can take the noise off again.
    counts = private_histogram(8, 3.0, multiplier)(clients, seed)
    print("With ε = 1:", np.round(counts))
