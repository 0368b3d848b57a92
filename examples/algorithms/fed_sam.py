"""FedSAM: each step follows the gradient at the worst weights nearby.

Qu et al., "Generalized Federated Learning via Sharpness Aware Minimization", 2022.
"""

from typing import Any

import jax
import optax

import digits
from tff_xla import learning


def fed_sam(
    model: learning.Model, rate: float = 0.3, rho: float = 0.05, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def nearby(grads: Any, params: Any, batch: Any, key: jax.Array) -> Any:
            scale = rho / (optax.tree.norm(grads) + 1e-12)
            return client.gradient(
                optax.tree.add_scale(params, scale, grads), batch, key
            )

        return client.train(optax.sgd(rate), adjust=nearby)

    return learning.algorithm(model, client_step, batch_size=16, **options)


if __name__ == "__main__":
    digits.run(fed_sam)
