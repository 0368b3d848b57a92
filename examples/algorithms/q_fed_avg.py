"""q-FedAvg: clients with a higher loss count for more, so that all do about as well.

Li et al., "Fair Resource Allocation in Federated Learning", 2020, algorithm 2. With
`q=0` it is FedAvg without weights.
"""

from typing import Any

import jax.numpy as jnp
import optax

import digits
from tff_xla import learning


def q_fed_avg(
    model: learning.Model, rate: float = 0.3, q: float = 1.0, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        report = client.train(optax.sgd(rate))
        # The paper's constant L is 1 / rate.
        slope = optax.tree.scale(1 / rate, report.update)
        loss = client.evaluate()["loss"] + 1e-10
        bound = (
            q * loss ** (q - 1) * optax.tree.norm(slope, squared=True) + loss**q / rate
        )
        weight, bound = jnp.where(report.weight > 0, jnp.array([loss**q, bound]), 0)
        return report._replace(update=slope, weight=weight, extra=(weight, bound))

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        weights, bounds = extra  # The update is a mean, and the paper takes the sum.
        return optax.tree.scale(
            jnp.where(bounds > 0, weights / bounds, 0), update
        ), None

    return learning.algorithm(model, client_step, server_step, batch_size=16, **options)


if __name__ == "__main__":
    digits.run(q_fed_avg)
