"""Writes `recorded/`: databases from TFF 0.87's own code, and what it reads there.

Run it in TFF's environment, from the top of the repository.
"""

import collections
import contextlib
import lzma
import pathlib
import sqlite3
import tempfile

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.simulation.baselines.cifar100 import (
    image_classification_preprocessing,
)
from tensorflow_federated.python.simulation.baselines.emnist import emnist_preprocessing
from tensorflow_federated.python.simulation.baselines.shakespeare import (
    char_prediction_preprocessing,
)

FOLDER = pathlib.Path("tests/datasets/recorded")
SIZES = {"f0": 3, "b1": 1, "c2": 2}
SPEC = tff.simulation.baselines.ClientSpec(1, 100, shuffle_buffer_size=1)
rng = np.random.default_rng(0)
datasets = tff.simulation.datasets


def text(count):
    return [
        "".join(rng.choice(list("To be, é~\n"), rng.integers(0, 120)))
        for _ in range(count)
    ]


def write(path, splits, columns):
    """TFF's writer gives a client one split, so each is written and then added."""
    for split in splits:
        clients = {
            name: collections.OrderedDict(columns(n)) for name, n in SIZES.items()
        }
        part = path.with_name("part") if path.exists() else path
        datasets.save_to_sql_client_data(
            list(clients),
            lambda name, c=clients: tf.data.Dataset.from_tensor_slices(c[name]),
            str(part),
            True,
            dict.fromkeys(clients, split),
        )
        if part != path:
            with contextlib.closing(sqlite3.connect(path)) as database, database:
                database.execute("ATTACH ? AS part", [str(part)])
                for table in "examples", "client_metadata":
                    database.execute(f"INSERT INTO {table} SELECT * FROM part.{table}")
    (FOLDER / f"{path.name}.lzma").write_bytes(
        lzma.compress(path.read_bytes(), lzma.FORMAT_ALONE)
    )


def record_datasets(cache):
    write(
        cache / "emnist_all.sqlite",
        ["all_train", "all_test", "digits_only_train", "digits_only_test"],
        lambda n: {
            "label": rng.integers(10, size=n),
            "pixels": np.float32(rng.random((n, 784)) > 0.1) / 3,
        },
    )
    write(
        cache / "cifar100.sqlite",
        ["train", "test"],
        lambda n: {
            "coarse_label": rng.integers(20, size=n),
            "image": rng.integers(3, size=(n, 3072)) * 100,
            "label": rng.integers(100, size=n),
        },
    )
    write(
        cache / "shakespeare.sqlite", ["train", "test"], lambda n: {"snippets": text(n)}
    )
    words = ["creation_date", "tags", "title", "tokens", "type"]
    write(
        cache / "stackoverflow.sqlite",
        ["train", "heldout", "test"],
        lambda n: {
            "score": rng.integers(-3, 9, n),
            **{name: text(n) for name in words},
        },
    )
    arrays = {}
    for name, loaded, preprocess in [
        (
            "emnist_all",
            datasets.emnist.load_data(False, cache),
            emnist_preprocessing.create_preprocess_fn(SPEC),
        ),
        (
            "cifar100",
            datasets.cifar100.load_data(cache),
            image_classification_preprocessing.create_preprocess_fn(SPEC, (24, 24, 3)),
        ),
        (
            "shakespeare",
            datasets.shakespeare.load_data(cache),
            char_prediction_preprocessing.create_preprocess_fn(SPEC),
        ),
        ("stackoverflow", datasets.stackoverflow.load_data(cache), None),
    ]:
        for client in loaded[-1].client_ids:
            data = loaded[-1].create_tf_dataset_for_client(client)
            for key, x in next(data.batch(100).as_numpy_iterator()).items():
                arrays[f"{name}/{client}/raw/{key}"] = (
                    x.astype(bytes) if x.dtype == object else x
                )
            for i, x in enumerate(
                next(preprocess(data).as_numpy_iterator()) if preprocess else ()
            ):
                arrays[f"{name}/{client}/ready/{i}"] = x
    np.savez_compressed(FOLDER / "examples.npz", **arrays)


def network(keras):
    """Keras 2 in TFF, and Keras 3 in the test, build the same one."""
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([6, 6, 1]),
            layers.Conv2D(3, 3, activation="tanh", trainable=False),
            layers.BatchNormalization(momentum=0.5),
            layers.Flatten(),
            layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.05)),
        ]
    )


def record_keras():
    clients = [
        (rng.normal(size=(n, 6, 6, 1)).astype(np.float32), rng.integers(4, size=n))
        for n in (7, 3, 10)
    ]
    data = [tf.data.Dataset.from_tensor_slices(x).batch(4) for x in clients]

    def model():
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(
            network(tf.keras), loss, data[0].element_spec
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.1)
    )
    state = process.initialize()
    first = process.get_model_weights(state)
    for _ in range(3):
        state = process.next(state, data).state
    groups = {
        "x": [x for x, _ in clients],
        "y": [y for _, y in clients],
        "first": first.trainable,
        "others": first.non_trainable,
        "last": process.get_model_weights(state).trainable,
    }
    np.savez_compressed(
        FOLDER / "keras.npz",
        **{f"{k}/{i}": x for k, xs in groups.items() for i, x in enumerate(xs)},
    )


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        record_datasets(pathlib.Path(folder))
    record_keras()
