"""Records FedAvg with server Adam in TFF 0.87. Run it where that is installed."""

import collections
import json
import pathlib

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

rng = np.random.default_rng(0)
shapes = (4, 5), (5,), (5, 3), (3,)
weights = [rng.normal(0, 0.5, shape).round(2).astype(np.float32) for shape in shapes]
clients = [
    (rng.normal(size=(n, 4)).round(2).astype(np.float32), rng.integers(3, size=n))
    for n in (7, 3, 9)
]
cohorts = [[0, 1, 2], [2, 0], [1, 2], [0, 1, 2]]


def model():
    layers = [tf.keras.layers.Dense(5, "tanh"), tf.keras.layers.Dense(3)]
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([tf.keras.Input([4]), *layers]),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        input_spec=(tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int64)),
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy("accuracy")],
    )


def run(epsilon):
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(0.1),
        tff.learning.optimizers.build_adam(0.05, 0.9, 0.99, epsilon),
    )
    start = tff.learning.models.ModelWeights(weights, [])
    state, rounds = process.set_model_weights(process.initialize(), start), []
    for cohort in cohorts:
        data = [tf.data.Dataset.from_tensor_slices(clients[i]) for i in cohort]
        output = process.next(state, [d.batch(4) for d in data])
        state, metrics = output.state, output.metrics["client_work"]["train"]
        rounds.append(
            collections.OrderedDict(
                weights=process.get_model_weights(state).trainable,
                accuracy=metrics["accuracy"],
                examples=metrics["num_examples"],
                loss=metrics["loss"],
            )
        )
    return rounds


record = {"weights": weights, "clients": clients, "cohorts": cohorts}
record["rounds"] = {epsilon: run(epsilon) for epsilon in (0.0, 1e-3)}
path = pathlib.Path(__file__).with_name("data") / "tff_fed_adam.json"
path.write_text(json.dumps(record, default=lambda x: x.tolist()) + "\n")
