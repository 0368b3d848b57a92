"""What a local computation does with its elements' strings runs ahead of it."""

import collections

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, assert_same, on_clients, run, sequence_of

from tff_xla_bridge import FallbackWarning

layers = tf.keras.layers
WORDS = ["ant", "bee", "cat", "dog", "eel"]


def clients(words_each, sizes=(7, 3, 0, 9)):
    rng = np.random.default_rng(0)

    def client(size):
        counts = rng.integers(1, words_each + 1, size)
        text = [" ".join(rng.choice([*WORDS, "Fox!"], n)) for n in counts]
        x = tf.constant(text, tf.string, [size, 1]), rng.random((size, 1), np.float32)
        return tf.data.Dataset.from_tensor_slices((x, rng.integers(2, size=size)))

    return [client(size).batch(4) for size in sizes]


def embedded(ids, **options):
    vectors = layers.Embedding(9, 3, **options)(ids)
    return layers.GlobalAveragePooling1D()(vectors)


def recurrent(ids):
    return layers.GRU(2)(layers.Embedding(9, 3, mask_zero=True)(ids))


def crossed(text, number):
    bucket = layers.Discretization([0.5])(number)
    return embedded(layers.HashedCrossing(9)((text, bucket)))


def counts(ids):
    return tf.reduce_sum(tf.one_hot(ids, 7), 1)


def vectorized(**options):
    return layers.TextVectorization(vocabulary=WORDS, **options)


@pytest.mark.parametrize(
    ("encode", "words_each"),
    [
        (lambda text, _: embedded(layers.StringLookup(vocabulary=WORDS)(text)), 1),
        (lambda text, _: embedded(layers.Hashing(9)(text)), 1),
        (crossed, 1),
        (lambda text, _: embedded(vectorized()(text), mask_zero=True), 5),
        (lambda text, _: recurrent(vectorized()(text)), 5),
        (lambda text, _: counts(vectorized()(text)), 5),
    ],
)
@pytest.mark.parametrize("loop", list(tff.learning.LoopImplementation))
def test_a_model_that_takes_strings_trains(compiled, native, encode, words_each, loop):
    data = clients(words_each)

    def model():
        inputs = tf.keras.Input([1], dtype=tf.string), tf.keras.Input([1])
        logits = layers.Dense(2)(layers.concatenate([encode(*inputs), inputs[1]]))
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(
            tf.keras.Model(inputs, logits), loss, data[0].element_spec
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.5), loop_implementation=loop
    )
    state = run(native, process.initialize)
    agree(compiled, native, process.next, state, data, tolerance=1e-5)


def records(*sizes):
    def record(i):
        example = tf.train.Example()
        example.features.feature["x"].float_list.value.extend(range(i + 1))
        return example.SerializeToString()

    lists = (tf.constant(list(map(record, range(n))), tf.string) for n in sizes)
    return [tf.data.Dataset.from_tensor_slices(x).batch(2) for x in lists]


def parsed_sum(batch):
    x = tf.io.parse_example(batch, {"x": tf.io.VarLenFeature(tf.float32)})["x"]
    return tf.reduce_sum(x.values)


@tf.function
def in_a_for_loop(data):
    total = 0.0
    for batch in data:
        total = 2 * total + parsed_sum(batch)
    return total


@pytest.mark.parametrize(
    "fn",
    [
        in_a_for_loop,
        lambda data: data.map(parsed_sum).reduce(0.0, tf.add),
        # The size of a batch of strings stays a size.
        lambda data: data.reduce(
            0.0, lambda s, x: tf.reduce_sum(tf.fill(tf.shape(x), s + 1))
        ),
    ],
)
def test_records_are_parsed_ahead(compiled, native, fn):
    data = records(5, 1, 4)
    agree(compiled, native, on_clients(fn, sequence_of(data[0])), data)


def test_strings_that_depend_on_the_state_stay_in_tensorflow(lenient, native):
    def fn(data):
        def step(total, words):
            text = tf.strings.join([words, tf.strings.as_string(total)])
            return total + tf.reduce_sum(tf.strings.length(text))

        return data.reduce(0, step)

    data = [tf.data.Dataset.from_tensor_slices(WORDS[:n]).batch(2) for n in (5, 2)]
    with pytest.warns(FallbackWarning, match="strings"):
        agree(lenient, native, on_clients(fn, sequence_of(data[0])), data)


def test_the_rest_may_turn_out_not_to_compile(lenient, native):
    def fn(data):
        def step(total, word):
            return total + tf.reduce_sum(tf.range(total % 5 + tf.strings.length(word)))

        return data.reduce(0, step)

    data = [tf.data.Dataset.from_tensor_slices(WORDS[:n]) for n in (5, 2)]
    with pytest.warns(FallbackWarning, match="not compiled"):
        agree(lenient, native, on_clients(fn, sequence_of(data[0])), data)


def test_a_check_on_strings_still_fails(compiled):
    def fn(data):
        def step(total, word):
            tf.debugging.assert_none_equal(word, "cat", message="no cats")
            return total + tf.strings.length(word)

        return data.reduce(0, step)

    comp = on_clients(fn, tff.SequenceType(np.str_))
    assert_same(run(compiled, comp, [["ant", "bee"]]), [np.int32(6)])
    with pytest.raises(ValueError, match="no cats"):
        run(compiled, comp, [WORDS])


def test_a_session_with_a_vocabulary_is_used_again(lenient, native, monkeypatch):
    def fn(data):
        lookup = layers.StringLookup(vocabulary=WORDS)

        def step(total, word):
            return total + lookup(tf.strings.substr(word, np.int64(0), 3 + total % 2))

        return data.reduce(np.int64(0), step)

    comp = on_clients(fn, tff.SequenceType(np.str_))
    data = [tf.data.Dataset.from_tensor_slices(WORDS)]
    with pytest.warns(FallbackWarning):
        agree(lenient, native, comp, data)
    monkeypatch.setattr(tf.compat.v1, "Session", None)
    assert run(lenient, comp, data) == [15]


def test_a_table_that_the_argument_fills_is_not_moved(lenient, native):
    def fn(arg):
        filling = tf.lookup.KeyValueTensorInitializer(WORDS, arg["values"])
        table = tf.lookup.StaticHashTable(filling, 0)
        return arg["words"].reduce(0, lambda total, word: total + table.lookup(word))

    member = tff.to_type(
        collections.OrderedDict(values=(np.int32, [5]), words=tff.SequenceType(np.str_))
    )
    data = [
        {"values": np.int32(range(n, n + 5)), "words": WORDS[:n]} for n in range(1, 9)
    ]
    with pytest.warns(FallbackWarning):
        got = run(lenient, on_clients(fn, member), data)
    assert got == [x["values"][: len(x["words"])].sum() for x in data]


def total_of_values(data):
    return data.reduce(0.0, lambda total, x: 2 * total + tf.reduce_sum(x.values))


@pytest.mark.parametrize(
    "fn",
    [
        lambda data: total_of_values(data.map(tf.sparse.from_dense).batch(2)),
        lambda data: total_of_values(data.map(lambda x: x[x > 0]).ragged_batch(2)),
        lambda data: data.reduce(
            np.int64(0),
            lambda s, x: s + tf.reduce_sum(layers.Hashing(7)(tf.argsort(x))),
        ),
    ],
)
def test_sparse_and_ragged_elements_and_hashed_numbers(compiled, native, fn):
    rows = np.float32(np.random.default_rng(0).integers(3, size=(9, 4)))
    data = [tf.data.Dataset.from_tensor_slices(rows[:n]) for n in (9, 1, 4)]
    agree(compiled, native, on_clients(fn, sequence_of(data[0])), data)
