"""FedProx against FedAvg, when 90% of the clients cannot finish their epochs.

This is the synthetic (1, 1) experiment of Li et al., "Federated Optimization in
Heterogeneous Networks", 2020. FedAvg drops a straggler; FedProx takes its partial work.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tff_xla
from tff_xla import learning

EPOCHS = 20


def synthetic(alpha: float = 1, beta: float = 1, clients: int = 30) -> dict[int, Any]:
    """Each client has a linear model and a distribution of features of its own."""
    rng, population = np.random.default_rng(0), {}
    for client, size in enumerate(rng.lognormal(4, 2, clients).astype(int) + 50):
        shift, centre = rng.normal(0, alpha), rng.normal(rng.normal(0, beta), 1, 60)
        w, b = rng.normal(shift, 1, (60, 10)), rng.normal(shift, 1, 10)
        x = rng.normal(centre, np.arange(1, 61) ** -0.6, (size, 60))
        population[client] = {"x": x, "y": (x @ w + b).argmax(1)}
    return population


def loss(params: Any, batch: Any) -> jax.Array:
    logits = batch["x"] @ params["w"] + params["b"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"])


def client_step(client: learning.Client) -> learning.Report:
    draw, cut = jax.random.split(client.key)
    straggles = jax.random.bernoulli(draw, 0.9)
    done = jax.random.randint(cut, (), 1, EPOCHS) * client.values["keeps_stragglers"]

    def proximal(grads: Any, params: Any, *_: Any) -> Any:
        return optax.tree.add_scale(
            grads, client.values["mu"], optax.tree.sub(params, client.params)
        )

    return client.train(
        optax.sgd(0.01), adjust=proximal, epochs=jnp.where(straggles, done, EPOCHS)
    )


def main(argv: list[str] | None = None) -> dict[str, np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", default=200, type=int)
    rounds = parser.parse_args(argv).rounds
    tff_xla.set_sync_local_xla_execution_context()
    clients = tff_xla.Population(synthetic())
    model = learning.Model(loss, {"w": np.zeros((60, 10)), "b": np.zeros(10)}, clients)
    process = learning.algorithm(
        model, client_step, batch_size=10, values={"mu": 0.0, "keeps_stragglers": True}
    )
    evaluation, losses = learning.Evaluation(model), {}
    for name, values in {
        "FedAvg": {"keeps_stragglers": False},
        "FedProx, mu = 0": {},
        "FedProx, mu = 1": {"mu": 1.0},
    }.items():
        _, history = learning.train(
            process.with_values(**values),
            clients,
            rounds=rounds,
            cohort_size=10,
            evaluate=lambda state: evaluation(state, clients),
            evaluate_every=1,
        )
        last = losses[name] = history.to_pandas()["eval_loss"].to_numpy()[
            -rounds // 4 :
        ]
        print(f"{name}: the late loss is {last.mean():.2f} ± {last.std():.2f}")
    return losses


if __name__ == "__main__":
    main()
