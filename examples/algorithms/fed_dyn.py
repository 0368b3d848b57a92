"""FedDyn: a linear term at each client makes its optimum that of the population.

Acar et al., "Federated Learning Based on Dynamic Regularization", 2021.
"""

from typing import Any

import jax
import optax

import digits
from tff_xla import learning


def fed_dyn(
    model: learning.Model,
    rate: float = 0.3,
    alpha: float = 0.05,
    population_size: int = digits.CLIENTS,
    **options: Any,
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def regularised(grads: Any, params: Any, *_: Any) -> Any:
            trees = grads, client.state, params, client.params
            return jax.tree.map(lambda g, own, w, s: g - own + alpha * (w - s), *trees)

        report = client.train(optax.sgd(rate), adjust=regularised)
        own = optax.tree.add_scale(client.state, alpha, report.update)
        return report._replace(state=own, extra=report.update)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        h = optax.tree.add_scale(state.shared, alpha / population_size, extra)
        return optax.tree.add_scale(update, 1 / alpha, h), h

    zeros = optax.tree.zeros_like(model.params)
    return learning.algorithm(
        model,
        client_step,
        server_step,
        batch_size=16,
        shared=zeros,
        client_state=zeros,
        aggregator=learning.mean(weighted=False),
        **options,
    )


if __name__ == "__main__":
    digits.run(fed_dyn)
