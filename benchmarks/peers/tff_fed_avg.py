"""TFF 0.87's own FedAvg on Keras models, on its native runtime or on the bridge."""

import contextlib
import pathlib
import sqlite3
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.workloads import Round, SqlWorkload, Workload

Cohort = Callable[[np.ndarray], list[tf.data.Dataset]]


def in_memory(workload: Workload) -> Cohort:
    """Makes each client's dataset once."""
    slices = map(tf.data.Dataset.from_tensor_slices, workload.clients())
    datasets = [dataset.batch(workload.batch) for dataset in slices]
    return lambda ids: [datasets[i] for i in ids]


def over_sql(workload: Workload) -> Cohort:
    """Makes the datasets anew each round, as with TFF's standard data sets."""
    # The benchmark gives each process a temporary folder of its own, and removes it.
    path = pathlib.Path(tempfile.mkdtemp(), "clients.sqlite")
    _write_database(path, workload)
    features = {
        "x": tf.io.FixedLenFeature(workload.features, tf.float32),
        "y": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, features)
        return example["x"], tf.cast(example["y"], tf.int32)

    data = tff.simulation.datasets.SqlClientData(str(path)).preprocess(
        lambda records: records.map(parse).shuffle(1000, seed=0).batch(workload.batch)
    )
    return lambda ids: [data.create_tf_dataset_for_client(str(i)) for i in ids]


def _write_database(path: pathlib.Path, workload: Workload) -> None:
    def serialize(x: np.ndarray, y: int) -> bytes:
        example = tf.train.Example()
        example.features.feature["x"].float_list.value.extend(x.ravel().tolist())
        example.features.feature["y"].int64_list.value.append(y)
        return example.SerializeToString()

    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto);"
            "CREATE TABLE client_metadata (client_id, split_name);"
            "CREATE INDEX by_client ON examples (client_id);"
        )
        for number, client in enumerate(workload.clients()):
            rows = [(str(number), record) for record in map(serialize, *client)]
            database.executemany("INSERT INTO examples VALUES ('train', ?, ?)", rows)
            database.execute(
                "INSERT INTO client_metadata VALUES (?, 'train')", [str(number)]
            )


def build_process(workload: Workload, element_spec: Any) -> Any:
    """Returns `build_weighted_fed_avg` for the workload's Keras model."""
    layers = tf.keras.layers

    def model_fn() -> Any:
        stack = [layers.InputLayer(workload.features)]
        shapes = workload.weight_shapes[::2]
        if len(shapes[0]) == 4:
            stack += [layers.Conv2D(s[-1], 3, activation="relu") for s in shapes[:2]]
            stack += [layers.MaxPool2D(), layers.Flatten()]
            shapes = shapes[2:]
        stack += [layers.Dense(s[-1], activation="relu") for s in shapes[:-1]]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([*stack, layers.Dense(workload.classes)]),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            input_spec=element_spec,
        )

    optimizer = tff.learning.optimizers.build_sgdm(workload.learning_rate)
    return tff.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)


def native(workload: Workload) -> Round:
    cohort = (over_sql if isinstance(workload, SqlWorkload) else in_memory)(workload)
    process = build_process(workload, cohort(np.array([0]))[0].element_spec)
    initial = tff.learning.models.ModelWeights(workload.weights(), [])
    state = process.set_model_weights(process.initialize(), initial)

    def step(_: Any, ids: np.ndarray) -> Any:
        nonlocal state
        state = process.next(state, cohort(ids)).state
        return state.global_model_weights.trainable

    return step


def bridged(workload: Workload) -> Round:
    import tff_xla_bridge  # TFF alone does not need it.

    tf.config.set_visible_devices([], "GPU")  # It is the worker's.
    tff_xla_bridge.set_sync_local_cpp_execution_context(strict=True)
    return native(workload)
