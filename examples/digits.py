"""Trains a network with FedAvg on scikit-learn's digits, split over uneven clients."""

from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets, model_selection

import tff_xla

CLIENTS, COHORT, ROUNDS = 40, 10, 150
EPOCHS, BATCH, LEARNING_RATE = 2, 16, 0.2

Model = dict[str, Any]


def split(labels: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Divides each digit in other proportions, so clients differ in size and mix."""
    owners = np.zeros(len(labels), int)
    for digit in range(10):
        shares = rng.dirichlet(np.full(CLIENTS, 0.3))
        owners[labels == digit] = rng.choice(CLIENTS, (labels == digit).sum(), p=shares)
    return [np.flatnonzero(owners == client) for client in range(CLIENTS)]


def logits(model: Model, x: jax.Array) -> jax.Array:
    return jax.nn.relu(x @ model["w1"] + model["b1"]) @ model["w2"] + model["b2"]


def loss(model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    log_p = jax.nn.log_softmax(logits(model, x))
    return -jnp.take_along_axis(log_p, y[:, None], axis=1).mean()


def make_round(model: Model) -> fl.Computation:
    model_type, key_type = tff_xla.type_of(model), tff_xla.type_of(jax.random.key(0))
    data_type = fl.SequenceType(
        (fl.TensorType(np.float32, [64]), fl.TensorType(np.int32))
    )

    @tff_xla.computation(model_type, key_type, data_type)
    def train(model: Model, key: jax.Array, examples: Any) -> tuple[Model, jax.Array]:
        def step(model: Model, batch: tuple) -> Model:  # The last batch is just short.
            grads = jax.grad(loss)(model, *batch)
            return jax.tree.map(lambda w, g: w - LEARNING_RATE * g, model, grads)

        batches = examples.shuffle(key).repeat(EPOCHS).batch(BATCH)
        return batches.reduce(model, step), examples.length

    @fl.federated_computation(
        fl.FederatedType(model_type, fl.SERVER),
        fl.FederatedType(key_type, fl.SERVER),
        fl.FederatedType(data_type, fl.CLIENTS),
    )
    def fed_avg(model: fl.Value, key: fl.Value, data: fl.Value) -> fl.Value:
        shared = fl.federated_broadcast(model), fl.federated_broadcast(key)
        trained, count = fl.federated_map(train, (*shared, data))
        return fl.federated_mean(trained, count)

    return fed_avg


def main() -> float:
    tff_xla.set_sync_local_xla_execution_context()
    rng = np.random.default_rng(0)
    images, labels = datasets.load_digits(return_X_y=True)
    x, test_x, y, test_y = model_selection.train_test_split(
        images / 16, labels, test_size=0.2, random_state=0
    )
    shares = split(y, rng)
    population = tff_xla.Population(zip(x[i], y[i], strict=True) for i in shares)
    sizes = list(map(len, shares))
    print(f"{CLIENTS} clients with {min(sizes)} to {max(sizes)} examples each")

    model = {
        "w1": rng.normal(0, 1 / 8, (64, 64)).astype(np.float32),
        "b1": np.zeros(64, np.float32),
        "w2": rng.normal(0, 1 / 8, (64, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }
    fed_avg = make_round(model)
    for number in range(1, ROUNDS + 1):
        cohort = population[rng.choice(CLIENTS, COHORT, replace=False)]
        model = fed_avg(model, jax.random.key(number), cohort)
        if number == 1 or number % 15 == 0:
            accuracy = float(np.mean(logits(model, test_x).argmax(1) == test_y))
            print(f"round {number:3}  test accuracy {accuracy:6.1%}", flush=True)
    return accuracy


if __name__ == "__main__":
    main()
