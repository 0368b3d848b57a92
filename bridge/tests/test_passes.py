"""A local computation that reads a dataset twice, or in part, is compiled."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, at_clients, identity, on_clients, run, sequence_of

from tff_xla_bridge._src.data import graphs

NUMBERS = tff.SequenceType(np.int64)
Dataset = tf.data.Dataset


def digest(numbers):
    """It depends on the order."""
    return numbers.reduce(np.int64(0), lambda s, i: (31 * s + tf.reduce_sum(i)) % 99991)


@tf.function
def three_loops(numbers):
    total = np.int64(0)
    for _ in range(3):
        for i in numbers:
            total = (31 * total + tf.reduce_sum(i)) % 99991
    return total


@tf.function
def with_an_iterator(numbers):
    total = np.int64(0)
    for i in iter(numbers):
        total = (31 * total + tf.reduce_sum(i)) % 99991
    return total


@tf.function
def with_iterators(numbers):
    return with_an_iterator(numbers), with_an_iterator(numbers)


@tf.function
def own_shuffle(numbers):
    again = numbers.shuffle(4, seed=5)
    return digest(again), digest(again)


READERS = [
    lambda x: digest(x.repeat(2)),
    tf.function(
        lambda x: (digest(x.repeat(2)), digest(x.repeat(1)), digest(x.skip(1)))
    ),
    tf.function(
        lambda x: (digest(x.take(3)), digest(x.map(tf.square).repeat(2)), digest(x))
    ),
    lambda x: digest(x.enumerate().filter(lambda i, _: i > 0).map(tf.add).repeat(2)),
    three_loops,
    with_iterators,
    own_shuffle,
]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "pipeline",
    [
        lambda d: d.shuffle(9, seed=1),
        lambda d: d.shuffle(4, seed=2).repeat(2).map(tf.negative),
    ],
)
def test_each_pass_has_natives_order(compiled, native, reader, pipeline):
    comp = on_clients(reader, NUMBERS)
    clients = [pipeline(Dataset.range(size)) for size in (7, 2, 9)]
    for _ in range(2):  # The second time, they come from the cache.
        agree(compiled, native, comp, clients)


@pytest.mark.parametrize(
    "randomise",
    [
        lambda d: d.shuffle(20),
        lambda d: d.map(lambda x: x + 20 * tf.random.uniform([], 0, 99, tf.int64)),
    ],
)
def test_each_pass_draws_anew(compiled, randomise):
    def whole(data):
        return data.batch(40).get_single_element()

    comp = on_clients(lambda x: (whole(x.repeat(2)), whole(x)), NUMBERS)
    clients = [randomise(Dataset.range(20))]
    calls = [run(compiled, comp, clients)[0] for _ in range(2)]
    passes = np.concatenate([x for call in calls for x in call]).reshape(6, 20)
    assert len(np.unique(passes, axis=0)) == 6
    assert (np.sort(passes % 20) == np.arange(20)).all()


def test_a_pass_over_what_the_computation_shuffled(compiled, native):
    shuffle = tff.tensorflow.computation(lambda d: d.shuffle(20, seed=3), NUMBERS)
    rest = on_clients(three_loops, NUMBERS)
    comp = tff.federated_computation(
        lambda x: rest(tff.federated_map(shuffle, x)), at_clients(NUMBERS)
    )
    agree(compiled, native, comp, [Dataset.range(20), [3, 1, 4]])


def test_a_pass_after_another_local_computation(compiled, native):
    double = tff.tensorflow.computation(lambda d: d.map(lambda x: 2 * x), NUMBERS)
    rest = tff.tensorflow.computation(three_loops, NUMBERS)
    comp = tff.federated_computation(lambda x: rest(double(x)), NUMBERS)
    agree(compiled, native, comp, Dataset.range(9).shuffle(9, seed=1))


def test_the_start_of_an_infinite_dataset(compiled, native):
    comp = on_clients(lambda x: digest(x.take(tf.constant(4, tf.int64) + 7)), NUMBERS)
    clients = [Dataset.range(3).repeat(), Dataset.range(5).shuffle(5, seed=1).repeat()]
    agree(compiled, native, comp, clients)


@pytest.mark.parametrize(
    ("comp", "argument"),
    [
        (identity(at_clients(NUMBERS)), [Dataset.range(9).shuffle(9, seed=1), [3, 1]]),
        (on_clients(lambda d: d.shuffle(9, seed=2), NUMBERS), [Dataset.range(9), [3]]),
        (on_clients(lambda d: d.batch(2), NUMBERS), [Dataset.range(9).shuffle(9, 3)]),
        (on_clients(lambda d: d.shuffle(9, 4).repeat(2), NUMBERS), [Dataset.range(9)]),
    ],
)
def test_a_returned_dataset_has_natives_order_in_each_pass(
    compiled, native, comp, argument
):
    def passes(context):
        return [
            [np.asarray(x).tolist() for x in dataset]
            for dataset in run(context, comp, argument) * 2
        ]

    want = passes(native)
    assert want[0] != want[len(argument)]
    assert passes(compiled) == passes(compiled) == want


def test_a_returned_dataset_draws_anew(compiled):
    comp = tff.tensorflow.computation(lambda: Dataset.range(30).shuffle(30).repeat())
    dataset = run(compiled, comp).take(30)
    first, second = (list(dataset.as_numpy_iterator()) for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(30))


@pytest.mark.parametrize("reader", [three_loops, lambda x: digest(x.repeat(2))])
def test_a_generator_runs_for_each_pass(compiled, reader):
    def counting():
        numbers, spec = itertools.count(), tf.TensorSpec([], tf.int64)
        return Dataset.from_generator(
            lambda: itertools.islice(numbers, 3), output_signature=spec
        )

    assert run(compiled, on_clients(reader, NUMBERS), [counting()]) == [
        reader(counting())
    ]


@pytest.mark.parametrize("count", [1, 2])
def test_one_epoch_after_another(compiled, native, count):
    """TensorFlow drops `repeat(1)`, which would make the shuffle skip an order."""

    def client(size):
        squares = Dataset.range(size).map(tf.square).shuffle(9, seed=1)
        return squares if count == 1 else squares.batch(2)

    @tf.function
    def epochs(x):
        return (
            digest(x.repeat(count)),
            digest(x.take(2)),
            digest(x.repeat(1)),
            digest(x),
        )

    clients = [client(7), client(9)]
    agree(compiled, native, on_clients(epochs, sequence_of(clients[0])), clients)


def test_passes_that_only_arrange_read_the_rows_once(compiled, native, monkeypatch):
    loads, load = [], graphs.load
    monkeypatch.setattr(graphs, "load", lambda x: (loads.append(x), load(x))[1])
    clients = [Dataset.range(11).shuffle(4, seed=3).batch(2)]
    thrice = tf.function(lambda x: [digest(x.repeat(n)) for n in (2, 1, 1)])
    agree(compiled, native, on_clients(thrice, sequence_of(clients[0])), clients)
    assert len(loads) == 1
