"""What was seen is not read or sent again, and what has changed is."""

import contextlib
import sqlite3
import threading
import time

import databases
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, at_clients, echo_of, run

import tff_xla_bridge
from tff_xla_bridge._src import wire
from tff_xla_bridge._src.data import files, graphs

pytestmark = pytest.mark.usefixtures("echoes")


@pytest.fixture
def traffic(monkeypatch):
    """Counts the tables that are sent, and the times that a database is opened."""
    counts = {"stored": 0, "inline": 0, "dropped": 0, "opened": 0, "protos": 0}
    send, load = wire.send, graphs.load

    def counting_send(stream, message):
        values = [x for x in message.get("atoms", []) if isinstance(x, dict)]
        groups = [x["clients"] for x in values if "clients" in x]
        tables = [x["table"] for group in groups for x in group if isinstance(x, dict)]
        counts["inline"] += sum(isinstance(table, dict) for table in tables)
        counts["stored"] += len(message.get("store", []))
        counts["dropped"] += len(message.get("drop", []))
        counts["protos"] += message.get("proto") is not None
        send(stream, message)

    def counting_load(serialized):
        with lock:
            counts["opened"] += b"SqlDataset" in serialized
        return load(serialized)

    lock = threading.Lock()
    monkeypatch.setattr(wire, "send", counting_send)
    monkeypatch.setattr(graphs, "load", counting_load)
    return counts


def settle(path):
    """A file that was only just written is not cached."""
    while files.stamp(bytes(path)) is None:
        time.sleep(0.01)


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "clients.sqlite"
    databases.write(path, databases.examples(0))
    settle(path)
    return path


def datasets(database, pipeline):
    data = databases.client_data(database).preprocess(pipeline)
    return list(map(data.create_tf_dataset_for_client, data.client_ids))


def negated(element):
    return tf.nest.map_structure(tf.negative, element)


@pytest.mark.parametrize(
    ("pipeline", "sent_again"),
    [
        (lambda d: d.batch(4), False),
        (lambda d: d.shuffle(9).map(negated).repeat(2).batch(4).prefetch(1), False),
        (lambda d: d.shuffle(9, seed=1).batch(4).map(negated), False),
        (lambda d: d.shuffle(9).batch(4).map(negated), True),
    ],
)
def test_new_objects_hit_the_cache(bridge, database, traffic, pipeline, sent_again):
    echo = echo_of(datasets(database, pipeline)[0])
    for _ in range(3):
        run(bridge, echo, datasets(database, pipeline))
    assert traffic["opened"] == 4
    assert (traffic["stored"], traffic["inline"]) == ((0, 12) if sent_again else (4, 0))
    assert traffic["protos"] <= 1


def test_client_ids_hit_the_cache(bridge, database, traffic):
    data = databases.client_data(database).preprocess(lambda d: d.shuffle(9).batch(4))
    open_all = tff.federated_computation(
        lambda ids: tff.federated_map(data.dataset_computation, ids),
        at_clients(np.str_),
    )
    for _ in range(3):
        run(bridge, open_all, data.client_ids)
    assert (traffic["opened"], traffic["stored"], traffic["inline"]) == (4, 4, 0)


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_changed_database_is_read_again(bridge, native, database, journal):
    with contextlib.closing(sqlite3.connect(database, isolation_level=None)) as writer:
        writer.execute(f"PRAGMA journal_mode={journal}")
        clients = datasets(database, lambda d: d.batch(4))
        echo = echo_of(clients[0])
        for row in range(1, 4):
            settle(database)
            agree(bridge, native, echo, clients)
            writer.execute("DELETE FROM examples WHERE rowid = ?", [row])
            agree(bridge, native, echo, clients)


@pytest.mark.parametrize(
    "open_file",
    [
        tf.data.TextLineDataset,
        lambda path: tf.data.Dataset.from_tensors(path).map(tf.io.read_file),
        lambda path: tf.data.Dataset.range(1).flat_map(
            lambda _: tf.data.TextLineDataset(path)
        ),
    ],
)
def test_a_changed_file_is_read_again(bridge, tmp_path, open_file):
    path = tmp_path / "lines.txt"
    dataset = open_file(str(path))
    for content in (b"old", b"new"):
        path.write_bytes(content)
        settle(path)
        [got] = run(bridge, echo_of(dataset), [dataset])
        assert list(got.as_numpy_iterator()) == [content]


def test_records_are_sent_once(bridge, tmp_path, traffic):
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(b"record")
    settle(path)
    for _ in range(2):
        dataset = tf.data.TFRecordDataset([str(path)])
        run(bridge, echo_of(dataset), [dataset])
    assert (traffic["stored"], traffic["inline"]) == (1, 0)


def test_a_changed_variable_or_constant_is_seen(bridge, native):
    shift = tf.Variable(0, dtype=tf.int64)
    shifted = tf.data.Dataset.range(3).map(lambda i: i + shift)
    for n in range(1, 3):
        shift.assign(n)
        scaled = tf.data.Dataset.range(3).map(lambda i, n=n: i * n)
        agree(bridge, native, echo_of(shifted), [shifted, scaled])


def test_the_cache_is_bounded(traffic):
    context = tff_xla_bridge.create_sync_local_cpp_execution_context(cache_bytes=20_000)
    arrays = [np.full(size, i) for i, size in enumerate([1000] * 5 + [9000])]
    clients = [tf.data.Dataset.from_tensor_slices(a).batch(9000) for a in arrays]
    echo = echo_of(clients[0])
    for cohort in ([0, 1], [1, 2, 3, 4, 1], [0, 4, 5, 5], [5, 1, 0]):
        got = run(context, echo, [clients[i] for i in cohort])
        for dataset, i in zip(got, cohort):
            np.testing.assert_array_equal(dataset.get_single_element(), arrays[i])
        assert traffic["stored"] - traffic["dropped"] == 2


def test_clients_are_read_in_parallel(bridge):
    both = threading.Barrier(2, timeout=60)
    spec = tf.TensorSpec([], tf.int32)
    dataset = tf.data.Dataset.from_generator(
        lambda: [both.wait()], output_signature=spec
    )
    got = run(bridge, echo_of(dataset), [dataset, dataset])
    assert {int(d.get_single_element()) for d in got} == {0, 1}
