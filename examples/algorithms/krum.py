"""Multi-Krum against clients that flip their labels and exaggerate their updates.

Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient
Descent", 2017. With `chosen=1` it is Krum itself.
"""

import functools
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

import digits
import tff_xla
from tff_xla import learning


def krum(attackers: int, chosen: int) -> learning.Aggregator:
    @tff_xla.computation
    def select(both: Any) -> Any:
        updates, present = both[0], both[1] > 0
        rows = jax.vmap(lambda update: ravel_pytree(update)[0])(updates)
        distances = jnp.where(
            present, jnp.sum((rows[:, None] - rows) ** 2, -1), jnp.inf
        )
        # Each one's distance to its n - f - 2 nearest, and to itself.
        nearest = jnp.arange(rows.shape[0]) < present.sum() - attackers - 1
        scores = jnp.where(nearest, jnp.sort(distances), 0).sum(1)
        best = jnp.argsort(jnp.where(present, scores, jnp.inf))[:chosen]
        return jax.tree.map(lambda x: x[best].mean(0), updates)

    def aggregate(state: Any, updates: Any, weights: Any, keys: Any) -> tuple:
        stacks = tff_xla.federated_stack(fl.federated_zip((updates, weights)))
        return state, fl.federated_map(select, stacks), {}

    return learning.Aggregator(aggregate)


def under_attack(
    model: learning.Model, attacks: dict, rate: float = 0.3, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        flips = client.values["attacks"]
        data = client.data.map(lambda e: (e[0], jnp.where(flips, 9 - e[1], e[1])))
        report = client.train(optax.sgd(rate), data=data)
        return report._replace(update=optax.tree.scale(1 + 4 * flips, report.update))

    return learning.algorithm(
        model, client_step, batch_size=16, values={"attacks": attacks}, **options
    )


if __name__ == "__main__":
    attacks = {client: client % 7 == 0 for client in range(digits.CLIENTS)}
    for name, aggregator in ("The mean", None), ("Multi-Krum", krum(3, chosen=6)):
        print(name)
        digits.run(
            functools.partial(under_attack, attacks=attacks, aggregator=aggregator)
        )
