"""Differential privacy for whole clients."""

from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._aggregators import aggregators, clipping, mechanisms
from tff_xla.learning._federated import Keys, apply


def private_mean(
    noise_multiplier: float,
    clip_norm: float,
    cohort_size: float,
    *,
    quantile: float | None = None,
    learning_rate: float = 0.2,
    count_stddev: float | None = None,
) -> aggregators.Aggregator:
    """The mean of DP-FedAvg (McMahan et al., 2018).

    Updates are clipped and summed without weights; one that is not finite counts as 0.
    The sum gets Gaussian noise, and is divided by `cohort_size` however many came.

    Args:
        noise_multiplier: The noise's standard deviation over `clip_norm`.
        clip_norm: The bound on each update's L2 norm.
        cohort_size: The expected number of clients in a round.
        quantile: If given, the norm follows this quantile of the updates' norms
            (Andrew et al., 2021). The count of clipped updates then gets noise too,
            and the sum gets more, so that both together have `noise_multiplier`.
        learning_rate: How fast the norm follows.
        count_stddev: The noise of that count; by default `cohort_size / 20`.
    """
    total = multiplier = _checks.within("noise_multiplier", noise_multiplier)
    initial = _checks.positive("clip_norm", clip_norm)
    cohort_size = _checks.positive("cohort_size", cohort_size)
    learning_rate = _checks.positive("learning_rate", learning_rate)
    default = cohort_size / 20 if total else 0
    stddev = _checks.within(
        "count_stddev", default if count_stddev is None else count_stddev
    )
    if quantile is not None:
        quantile = _checks.within("quantile", quantile, 0, 1)
        multiplier = _multiplier_of_sum(total, stddev)

    def contribute(update: Any, weight: jax.Array, norm: jax.Array) -> Any:
        update, weight, _ = aggregators.drop_non_finite(update, weight)
        update, above = clipping.clipped(update, norm)
        # Centred, so that a client moves the count by at most 1/2.
        return update, jnp.where(weight > 0, 0.5 - above, 0)

    def add_noise(sums: Any, norm: jax.Array, key: jax.Array) -> Any:
        def noised(x: jax.Array, key: jax.Array, stddev: Any) -> jax.Array:
            if jnp.iscomplexobj(x):  # JAX shares the variance between the two parts.
                stddev *= 2**0.5
            noise = stddev * jax.random.normal(key, x.shape, x.dtype)
            return (x + noise) / cohort_size

        (update, count), (keys, key) = sums, aggregators.keys_like(sums, key)
        mean = jax.tree.map(lambda x, k: noised(x, k, multiplier * norm), update, keys)
        if quantile is None:
            return norm, mean
        below = noised(count, key, stddev) + 0.5
        return clipping.moved(norm, below, quantile, learning_rate), mean

    def aggregate(norm: Any, updates: Any, weights: Any, keys: Keys) -> Any:
        parts = apply(contribute, updates, weights, fl.federated_broadcast(norm))
        new_norm, mean = apply(add_noise, fl.federated_sum(parts), norm, keys.server)
        return new_norm, mean, {} if quantile is None else {"clip_norm": norm}

    mechanism = mechanisms.Mechanism(total, cohort_size)
    return aggregators.Aggregator(
        mechanisms.announcing(aggregate, mechanism),
        mechanisms.announcing(lambda _: np.float32(initial), mechanism),
        total,
    )


def _multiplier_of_sum(total: float, count_stddev: float) -> float:
    """Theorem 1 of Andrew et al."""
    if total == 0:
        return 0
    if total >= 2 * count_stddev:
        raise ValueError(
            f"With `count_stddev` at {count_stddev}, the count alone spends all the "
            f"privacy of the noise multiplier {total}. Set it above {total / 2}."
        )
    return (total**-2 - (2 * count_stddev) ** -2) ** -0.5


def epsilon(
    noise_multiplier: float,
    *,
    rounds: int,
    cohort_size: float,
    population_size: int,
    delta: float,
) -> float:
    """Returns the ε of `rounds` of `private_mean`, from `dp-accounting`'s RDP bound.

    It is for adding or removing one client, when each client joins each round on its
    own with the probability `cohort_size / population_size`, as under `train`.
    """
    import dp_accounting

    rate = cohort_size / _checks.count("population_size", population_size)
    noise = dp_accounting.GaussianDpEvent(
        _checks.within("noise_multiplier", noise_multiplier)
    )
    accountant = dp_accounting.rdp.RdpAccountant()
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(rate, noise),
        _checks.count("rounds", rounds),
    )
    return float(accountant.get_epsilon(_checks.within("delta", delta, 0, 1)))
