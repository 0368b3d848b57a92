"""What these examples share: handwritten digits over clients, and a small network."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from sklearn import datasets

import tff_xla
from tff_xla import learning

CLIENTS = 20


def clients() -> tuple[tff_xla.Population, tff_xla.Population]:
    """Returns each client's training and test data, which have few classes each."""
    x, y = datasets.load_digits(return_X_y=True)
    split = learning.split_dirichlet(y, CLIENTS, alpha=0.2)
    test = {client: rows[::4] for client, rows in split.items()}
    train = {client: np.setdiff1d(rows, test[client]) for client, rows in split.items()}
    return learning.population((x / 16, y), train), learning.population(
        (x / 16, y), test
    )


def features(params: Any, x: jax.Array) -> jax.Array:
    return jax.nn.tanh(x @ params["body"])


def loss(params: Any, batch: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
    x, y = batch
    logits = features(params, x) @ params["head"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return losses, {"accuracy": logits.argmax(-1) == y}


def model() -> learning.Model:
    rng = np.random.default_rng(0)
    params = {
        "body": rng.normal(0, 0.2, (64, 32)),
        "head": rng.normal(0, 0.2, (32, 10)),
    }
    return learning.Model(loss, params, (np.zeros((1, 64)), [0]))


def run(
    make: Callable[[learning.Model], learning.Process],
    personalize: Callable[[learning.Client], Any] | None = None,
    **options: Any,
) -> None:
    """Trains for 40 rounds, and prints the accuracy. `options` are those of `train`."""
    tff_xla.set_sync_local_xla_execution_context()
    (train, test), network = clients(), model()
    state, _ = learning.train(
        make(network), train, rounds=40, **options or {"cohort_size": 10}
    )
    evaluation = learning.Evaluation(network, personalize=personalize)
    metrics = evaluation(state, test, train=train if personalize else None)
    print(f"Test accuracy: {metrics['accuracy']:.1%}")
