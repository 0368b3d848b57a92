"""Synthetic clients, stored and parsed as TFF's standard data sets are."""

from __future__ import annotations

import collections
import contextlib
import pathlib
import sqlite3
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

ClientData = tff.simulation.datasets.ClientData
Example = dict[str, Any]

CLIENTS = 24
WORDS = [f"w{i}" for i in range(10_000)]
TAGS = [f"t{i}" for i in range(500)]
MOVIES = 3706


def emnist(folder: pathlib.Path) -> ClientData:
    def example(rng: np.random.Generator) -> Example:
        return {"label": rng.integers(62), "pixels": rng.random((28, 28), np.float32)}

    return _stored(folder / "emnist", example, 20, 140, {"label": tf.int32})


def cifar100(folder: pathlib.Path) -> ClientData:
    def example(rng: np.random.Generator) -> Example:
        label, image = rng.integers(100), rng.integers(256, size=(32, 32, 3))
        return {"coarse_label": label // 5, "image": image, "label": label}

    return _stored(folder / "cifar100", example, 10, 50, {"image": tf.uint8})


def shakespeare(folder: pathlib.Path) -> ClientData:
    def example(rng: np.random.Generator) -> Example:
        letters = rng.choice(list("etaoin shrdlu,.AT\n"), rng.integers(10, 250))
        return {"snippets": "".join(letters)}

    return _stored(folder / "shakespeare", example, 2, 12)


def stackoverflow(folder: pathlib.Path) -> ClientData:
    def example(rng: np.random.Generator) -> Example:
        def draw(letter: str, most: int, among: int) -> list[str]:
            numbers = rng.zipf(1.3, rng.integers(1, most + 1)) % among
            return [f"{letter}{i}" for i in numbers]

        return {
            "creation_date": "2018-02-28 19:06:18.34 UTC",
            "score": rng.integers(10),
            "tags": "|".join(draw("t", 4, 550)),
            "title": " ".join(draw("w", 10, 11_000)),
            "tokens": " ".join(draw("w", 30, 11_000)),
            "type": "question",
        }

    return _stored(folder / "stackoverflow", example, 5, 70)


def movielens(folder: pathlib.Path) -> ClientData:
    def example(rng: np.random.Generator) -> Example:
        rating = rng.integers(1, 6, 1).astype(np.float32)
        return {"x": rng.integers(MOVIES, size=1), "y": rating}

    return _stored(folder / "movielens", example, 20, 300)


def _stored(
    path: pathlib.Path,
    example: Callable[[np.random.Generator], Example],
    fewest: int,
    most: int,
    casts: dict[str, tf.DType] | None = None,
) -> ClientData:
    """Returns clients of uneven sizes, from a database that is written once."""
    rng = np.random.default_rng(0)
    features = {
        name: tf.io.FixedLenFeature(np.shape(x), tf.constant(x).dtype)
        for name, x in example(rng).items()
    }
    if not path.exists():
        sizes = rng.integers(fewest, most + 1, CLIENTS)
        _write(path, [[example(rng) for _ in range(size)] for size in sizes])

    def parse(record: tf.Tensor) -> Example:
        parsed = tf.io.parse_example(record, features)
        parsed |= {
            name: tf.cast(parsed[name], to) for name, to in (casts or {}).items()
        }
        return collections.OrderedDict(sorted(parsed.items()))

    return tff.simulation.datasets.SqlClientData(str(path), "train").preprocess(
        lambda records: records.map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    )


def _write(path: pathlib.Path, clients: list[list[Example]]) -> None:
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(
            "CREATE TABLE examples (split_name, client_id, serialized_example_proto);"
            "CREATE TABLE client_metadata (client_id, split_name);"
            "CREATE INDEX by_client ON examples (client_id);"
        )
        for number, examples in enumerate(clients):
            rows = [(str(number), _serialize(example)) for example in examples]
            database.executemany("INSERT INTO examples VALUES ('train', ?, ?)", rows)
            database.execute(
                "INSERT INTO client_metadata VALUES (?, 'train')", [str(number)]
            )


def _serialize(example: Example) -> bytes:
    proto = tf.train.Example()
    for name, value in example.items():
        feature = proto.features.feature[name]
        if isinstance(value, str):
            feature.bytes_list.value.append(value.encode())
        else:
            array = np.ravel(value)
            kind = feature.float_list if array.dtype.kind == "f" else feature.int64_list
            kind.value.extend(array.tolist())
    return proto.SerializeToString()
