"""FLTrust: the server trusts an update as far as it agrees with one on data of its own.

Cao et al., "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping",
2021.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import digits
from tff_xla import learning


def fl_trust(
    model: learning.Model, root: tuple, attacks: dict, rate: float = 0.3, **options: Any
) -> learning.Process:
    """`root` holds the server's batches, stacked. An attacker reverses its update."""

    def client_step(client: learning.Client) -> learning.Report:
        report = client.train(optax.sgd(rate))
        update = ravel_pytree(report.update)[0]
        sent = jnp.where(client.values["attacks"], -5 * update, update)
        return report._replace(update=None, each=sent)

    def sgd(params: Any, batch: Any) -> tuple:
        grads = jax.grad(lambda w: digits.loss(w, batch)[0].mean())(params)
        return optax.tree.add_scale(params, -rate, grads), None

    def server_step(state: learning.State, update: Any, each: jax.Array) -> tuple:
        trained, _ = jax.lax.scan(sgd, state.params, root)
        own, unravel = ravel_pytree(optax.tree.sub(state.params, trained))
        units = each / jnp.maximum(jnp.linalg.norm(each, axis=1, keepdims=True), 1e-30)
        trust = jax.nn.relu(units @ own)  # The cosine, times a factor that cancels.
        shares = trust / jnp.maximum(trust.sum(), 1e-30)
        update = unravel(jnp.linalg.norm(own) * shares @ units)
        return update, None, {"trust": shares}

    return learning.algorithm(
        model,
        client_step,
        server_step,
        batch_size=16,
        values={"attacks": attacks},
        **options,
    )


if __name__ == "__main__":
    train, _ = digits.clients()
    x, y = map(np.concatenate, zip(*map(train.client, train.ids), strict=True))
    rows = np.random.default_rng(0).choice(len(y), (6, 16), replace=False)
    attacks = {client: client % 4 == 0 for client in range(digits.CLIENTS)}
    digits.run(lambda model: fl_trust(model, (x[rows], y[rows]), attacks))
