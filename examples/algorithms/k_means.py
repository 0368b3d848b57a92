"""k-means, by Lloyd's algorithm. The server sees each cluster's sum and size.

Dhillon and Modha, "A Data-Clustering Algorithm on Distributed Memory Multiprocessors",
2000. The weights of the model are the centres, and its loss is the squared distance to
the nearest.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import digits
import tff_xla
from tff_xla import learning


def distances(centres: jax.Array, points: jax.Array) -> jax.Array:
    return jnp.sum((points[:, None] - centres) ** 2, -1)


def k_means(centres: np.ndarray, **options: Any) -> learning.Process:
    def client_step(client: learning.Client) -> learning.Report:
        def add(totals: Any, points: jax.Array, key: jax.Array) -> Any:
            nearest = distances(client.params, points).argmin(1)
            return totals[0].at[nearest].add(points), totals[1].at[nearest].add(1)

        zeros = jnp.zeros(centres.shape), jnp.zeros((len(centres), 1), int)
        metrics = {"loss": client.evaluate()["loss"]}
        return learning.Report(extra=client.reduce(zeros, add), metrics=metrics)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        sums, sizes = extra  # A centre without points stays where it is.
        return jnp.where(sizes > 0, state.params - sums / sizes, 0), None

    model = learning.Model(lambda c, x: distances(c, x).min(1), centres, centres)
    return learning.algorithm(
        model, client_step, server_step, batch_size=64, shuffle=False, **options
    )


if __name__ == "__main__":
    tff_xla.set_sync_local_xla_execution_context()
    labelled = digits.clients()[0]
    clients = {client: labelled.client(client)[0] for client in labelled.ids}
    first = np.random.default_rng(0).uniform(0.2, 0.4, (10, 64))
    _, history = learning.train(k_means(first), clients, rounds=20)
    print(f"The loss fell from {history[0]['loss']:.2f} to {history[-1]['loss']:.2f}.")
