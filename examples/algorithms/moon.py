"""MOON: a client's features stay near the server's, and away from its own last ones.

Li, He and Song, "Model-Contrastive Federated Learning", 2021.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import digits
from tff_xla import learning


def moon(
    model: learning.Model,
    rate: float = 0.3,
    mu: float = 1.0,
    temperature: float = 0.5,
    **options: Any,
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def contrast(params: Any, x: jax.Array) -> jax.Array:
            own = digits.features(params, x)
            others = (digits.features(w, x) for w in (client.params, client.state))
            near, far = (optax.cosine_similarity(own, z) / temperature for z in others)
            return jnp.mean(jnp.logaddexp(near, far) - near)

        def contrasted(grads: Any, params: Any, batch: Any, key: jax.Array) -> Any:
            return optax.tree.add_scale(grads, mu, jax.grad(contrast)(params, batch[0]))

        report = client.train(optax.sgd(rate), adjust=contrasted)
        return report._replace(state=report.params)

    return learning.algorithm(
        model, client_step, batch_size=16, client_state=model.params, **options
    )


if __name__ == "__main__":
    digits.run(moon)
