"""HeteroFL: a weaker client trains a narrower network, which is a part of the whole.

Diao et al., "HeteroFL: Computation and Communication Efficient Federated Learning for
Heterogeneous Clients", 2021.
"""

from typing import Any

import jax.numpy as jnp
import optax

import digits
from tff_xla import learning


def hetero_fl(
    model: learning.Model, shares: dict, rate: float = 0.3, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        share, width = client.values["share"], len(client.params["head"])
        units = jnp.arange(width) < jnp.ceil(share * width)
        mask = {"body": units[None, :], "head": units[:, None]}
        # The paper's scaler divides the hidden layer's input by the share.
        data = client.data.map(lambda example: (example[0] / share, example[1]))
        return client.train(optax.sgd(rate), mask=mask, data=data)

    return learning.algorithm(
        model,
        client_step,
        batch_size=16,
        aggregator=learning.mean(weighted=False),
        values={"share": shares},
        **options,
    )


if __name__ == "__main__":
    shares = {client: 0.5 ** (client % 3) for client in range(digits.CLIENTS)}
    digits.run(lambda model: hetero_fl(model, shares))
