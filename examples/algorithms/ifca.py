"""IFCA: there are several models, and each client trains the one that suits it best.

Ghosh et al., "An Efficient Framework for Clustered Federated Learning", 2020.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

import digits
from tff_xla import learning


def best_model(client: learning.Client) -> tuple[jax.Array, Any]:
    losses = jax.lax.map(lambda params: client.evaluate(params)["loss"], client.shared)
    best = jnp.argmin(losses)
    return jnp.arange(len(losses)) == best, jax.tree.map(
        lambda x: x[best], client.shared
    )


def ifca(
    model: learning.Model, rate: float = 0.3, clusters: int = 3, **options: Any
) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        member, start = best_model(client)
        report = client.train(optax.sgd(rate), start=start)
        member = member * (report.weight > 0)
        change = optax.tree.sub(report.params, start)
        extra = jax.tree.map(lambda x: jnp.tensordot(member, x, 0), change), member
        return report._replace(update=None, extra=extra)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        sums, members = extra
        means = jax.vmap(optax.tree.scale)(1 / jnp.maximum(members, 1), sums)
        return update, optax.tree.add(state.shared, means), {"members": members}

    def first(key: jax.Array) -> Any:
        return optax.tree.add_scale(
            model.params, 0.1, optax.tree.random_like(key, model.params)
        )

    models = jax.vmap(first)(jax.random.split(jax.random.key(0), clusters))
    return learning.algorithm(
        model, client_step, server_step, batch_size=16, shared=models, **options
    )


if __name__ == "__main__":
    digits.run(ifca, lambda client: best_model(client)[1])
