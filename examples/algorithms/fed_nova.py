"""FedNova: clients that take more steps do not pull the model further.

Wang et al., "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
Optimization", 2020.
"""

from typing import Any

import jax.numpy as jnp
import optax

import digits
from tff_xla import learning


def fed_nova(
    model: learning.Model, rate: float = 0.3, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        report = client.train(optax.sgd(rate))
        per_step = optax.tree.scale(1 / jnp.maximum(report.steps, 1), report.update)
        extra = report.weight * report.steps, report.weight
        return report._replace(update=per_step, extra=extra)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        mean_steps = extra[0] / jnp.maximum(extra[1], 1)
        return optax.tree.scale(mean_steps, update), None

    return learning.algorithm(model, client_step, server_step, batch_size=16, **options)


if __name__ == "__main__":
    digits.run(fed_nova)
