"""Ditto: beside FedAvg, each client trains weights of its own, near the server's.

Li et al., "Ditto: Fair and Robust Federated Learning Through Personalization", 2021.
"""

from typing import Any

import optax

import digits
from tff_xla import learning


def ditto(
    model: learning.Model, rate: float = 0.3, pull: float = 0.5, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def pulled(grads: Any, params: Any, *_: Any) -> Any:
            return optax.tree.add_scale(
                grads, pull, optax.tree.sub(params, client.params)
            )

        own = client.train(optax.sgd(rate), adjust=pulled, start=client.state)
        return client.train(optax.sgd(rate))._replace(state=own.params)

    return learning.algorithm(
        model, client_step, batch_size=16, client_state=model.params, **options
    )


def own_weights(client: learning.Client) -> Any:
    return client.state


if __name__ == "__main__":
    digits.run(ditto, own_weights)
