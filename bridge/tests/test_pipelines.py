"""Each pipeline gives the batches that native sees, also from the cache."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, assert_same, at_clients, echo_of, run

pytestmark = pytest.mark.usefixtures("echoes")

Dataset = tf.data.Dataset


def rows(n):
    return Dataset.from_tensor_slices(
        (np.arange(2 * n, dtype=np.float32).reshape(n, 2), np.arange(n))
    )


def ragged(n):
    return Dataset.range(n).map(lambda i: tf.range(i % 3))


def words(n):
    return Dataset.from_tensor_slices(
        tf.constant([b"w\0" * i for i in range(n)], tf.string)
    )


def looked_up(n):
    keys = tf.lookup.KeyValueTensorInitializer(np.array([1, 2]), np.array([n, 20]))
    return Dataset.range(n).map(tf.lookup.StaticHashTable(keys, -1).lookup)


def centred(x, y):
    return x - tf.reduce_max(x), y


PIPELINES = {
    "slices": rows,
    "batch": lambda n: rows(n).batch(3).prefetch(2),
    "whole batches": lambda n: rows(n).batch(3, drop_remainder=True),
    "parallel batch": lambda n: rows(n).batch(3, True, num_parallel_calls=2),
    "batch twice": lambda n: rows(n).batch(2, True).batch(2),
    "map after batch": lambda n: rows(n).batch(3).map(centred),
    "shuffle": lambda n: rows(n).shuffle(4, seed=1).batch(3),
    "shuffle, repeat": lambda n: rows(n).shuffle(4, seed=1).repeat(3).batch(4),
    "one order": lambda n: rows(n).shuffle(9, 1, False).repeat(2).batch(4),
    "repeat, shuffle": lambda n: rows(n).repeat(2).shuffle(5, seed=2).batch(4),
    "shuffle, map": lambda n: (
        rows(n).shuffle(9, seed=3).map(centred).repeat(2).batch(4)
    ),
    "tutorial": lambda n: rows(n).repeat(2).shuffle(9, seed=1).batch(4).map(centred),
    "shuffled batches": lambda n: rows(n).batch(2).shuffle(9, seed=1).repeat(2),
    "batch, repeat": lambda n: rows(n).shuffle(9, seed=1).batch(2).repeat(2).skip(1),
    "endless, then cut": lambda n: rows(n).shuffle(9, seed=1).repeat().batch(2).take(9),
    "huge, then cut": lambda n: Dataset.range(10**15).shuffle(4, seed=1).take(n),
    "cached shuffle": lambda n: rows(n).shuffle(9, seed=1).cache().repeat(2),
    "filter": lambda n: rows(n).shuffle(9, seed=1).filter(lambda x, y: y % 2 == 0),
    "ragged": lambda n: ragged(n).shuffle(9, seed=1),
    "padded": lambda n: ragged(n).shuffle(9, seed=1).padded_batch(3),
    "zip": lambda n: Dataset.zip((rows(n).shuffle(9, seed=1), words(n))).batch(2),
    "enumerate": lambda n: rows(n).shuffle(9, seed=1).enumerate(),
    "flat map": lambda n: (
        Dataset.range(n).flat_map(lambda i: Dataset.range(i)).batch(4)
    ),
    "window": lambda n: Dataset.range(n).window(2).shuffle(3, 1).flat_map(lambda w: w),
    "strings": lambda n: words(n).shuffle(9, seed=1).batch(2),
    "table": looked_up,
    "seeded noise": lambda n: Dataset.range(n).map(
        lambda _: tf.random.uniform([], seed=4)
    ),
    "faulty beyond the end": lambda n: (
        Dataset.range(9, -1, -1).map(lambda i: 9 // i).shuffle(2, seed=1).take(n % 4)
    ),
    "unsorted names": lambda n: (
        rows(n).map(lambda x, y: collections.OrderedDict(z=x, a=(y, -y))).batch(3)
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_gives_natives_batches(bridge, native, name):
    def clients():
        return [PIPELINES[name](n) for n in (7, 0, 1, 6)]

    first = clients()
    echo = echo_of(first[0])
    want = [list(d.as_numpy_iterator()) for d in run(native, echo, first)]
    for datasets in (first, first, clients()):
        got = [list(d.as_numpy_iterator()) for d in run(bridge, echo, datasets)]
        assert_same(got, want)


def test_a_local_computation_sees_natives_order_and_names(bridge, native):
    dataset = (
        Dataset.range(9)
        .map(lambda i: collections.OrderedDict(z=i, a=2 * i + 1))
        .shuffle(5, seed=7)
        .repeat(2)
        .batch(4)
    )

    @tff.tensorflow.computation(
        tff.SequenceType(tff.types.tensorflow_to_type(dataset.element_spec))
    )
    def digest(batches):
        return batches.reduce(np.int64(0), lambda s, b: 3 * s + b["z"][0] - b["a"][-1])

    agree(bridge, native, digest, dataset)
    agree(bridge, native, digest, list(dataset.as_numpy_iterator()))


@pytest.mark.parametrize(
    "after", [lambda d: d, lambda d: d.batch(7).map(tf.abs).unbatch()]
)
@pytest.mark.parametrize("reshuffle", [True, False])
def test_an_unseeded_shuffle_reshuffles(bridge, after, reshuffle):
    dataset = after(Dataset.range(40).shuffle(40, None, reshuffle).repeat(2))
    echo = echo_of(dataset)
    seen = [
        tuple(d.as_numpy_iterator())
        for _ in range(2)
        for d in run(bridge, echo, [dataset] * 2)
    ]
    assert len(set(seen)) == 4
    for order in seen:
        assert sorted(order[:40]) == sorted(order[40:]) == list(range(40))
        assert (order[:40] != order[40:]) == reshuffle


def test_a_small_buffer_shuffles_only_nearby(bridge):
    dataset = Dataset.range(200).shuffle(3)
    [got] = run(bridge, echo_of(dataset), [dataset])
    order = np.array(list(got.as_numpy_iterator()))
    assert sorted(order) == list(range(200))
    assert (order - np.arange(200)).max() == 2


def test_a_generator_runs_on_each_call(bridge):
    numbers = iter(range(100))
    spec = tf.TensorSpec([None], tf.int32)
    dataset = Dataset.from_generator(
        lambda: [[next(numbers)], [9, 9]], output_signature=spec
    )
    echo = echo_of(dataset)
    for first in range(2):
        [got] = run(bridge, echo, [dataset])
        assert [x.tolist() for x in got.as_numpy_iterator()] == [[first], [9, 9]]


def test_an_error_in_a_pipeline_is_tensorflows(bridge):
    dataset = Dataset.range(3).map(lambda i: 9 // i)
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        run(bridge, echo_of(dataset), [dataset])


def test_lists_and_arrays(bridge, native):
    element = collections.OrderedDict(y=np.int32, x=tff.TensorType(np.float32, [None]))
    echo = tff.federated_computation(lambda x: x, at_clients(tff.SequenceType(element)))
    clients = [[{"x": [1.0, 2.0], "y": 3}, (4, np.ones(1))], [{"x": [0.5], "y": 1}]]
    agree(bridge, native, echo, clients)
    [got] = run(bridge, echo_of(Dataset.range(1)), [np.arange(3)])
    assert list(got.as_numpy_iterator()) == [0, 1, 2]


def test_a_dataset_of_another_type_is_refused(bridge):
    with pytest.raises(TypeError, match="Expected a dataset of int64"):
        run(bridge, echo_of(Dataset.range(1)), [Dataset.range(1), words(1)])


def test_a_random_map_that_calls_a_function(bridge):
    shift = tf.function(lambda x: x + 9 * tf.random.uniform([], 0, 9, tf.int64))
    dataset = tf.data.Dataset.range(4).map(lambda x: shift(x) % 9)
    [got] = run(bridge, echo_of(dataset), [dataset])
    assert list(got.as_numpy_iterator()) == [0, 1, 2, 3]
