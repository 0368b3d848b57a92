"""Mime with momentum: clients apply the server's momentum, and reduce their variance.

Karimireddy et al., "Mime: Mimicking Centralized Stochastic Algorithms in Federated
Learning", 2020. A round of the paper first gathers the cohort's mean gradient `c`, and
then trains. Here each of those is a round, so each cohort takes part twice.
"""

from typing import Any

import jax
import numpy as np
import optax

import digits
from tff_xla import learning


def mime(
    model: learning.Model, rate: float = 0.3, beta: float = 0.5, **options: Any
) -> learning.Process:
    def blend(grads: Any, momentum: Any) -> Any:
        return jax.tree.map(lambda g, m: (1 - beta) * g + beta * m, grads, momentum)

    def client_step(client: learning.Client) -> learning.Report:
        c, momentum = client.shared
        gathers = client.round % 2 == 0

        def corrected(grads: Any, params: Any, batch: Any, key: jax.Array) -> Any:
            drift = optax.tree.sub(c, client.gradient(client.params, batch, key))
            return blend(optax.tree.add(grads, drift), momentum)

        def train() -> learning.Report:
            report = client.train(optax.sgd(rate), adjust=corrected)
            return report._replace(params=None, steps=None, optimizer_state=None)

        return jax.lax.cond(gathers, client.full_gradient, train)

    def server_step(state: learning.State, update: Any, extra: Any) -> tuple:
        c, momentum = state.shared
        gathered = optax.tree.zeros_like(update), (update, momentum)
        trained = update, (c, blend(c, momentum))
        return optax.tree.where(state.round % 2 == 0, gathered, trained)

    shared = optax.tree.zeros_like((model.params, model.params))
    return learning.algorithm(
        model, client_step, server_step, batch_size=16, shared=shared, **options
    )


def each_cohort_twice(round: int, rng: np.random.Generator) -> np.ndarray:
    return np.random.default_rng((round - 1) // 2).choice(
        digits.CLIENTS, 10, replace=False
    )


if __name__ == "__main__":
    digits.run(mime, sampler=each_cohort_twice)
