"""What the worker cannot run still runs, and says so once."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, at_clients, run

from tff_xla_bridge import FallbackWarning

IMAGE = tff.TensorType(np.uint8, [2, 2, 1])
IMAGES = [np.full([2, 2, 1], i, np.uint8) for i in (1, 2, 3)]
NUMBERS = tff.SequenceType(np.int64)


def through_png(image):
    return tf.cast(tf.reduce_max(tf.io.decode_png(tf.io.encode_png(image))), tf.int64)


def mapped(fn, member):
    local_comp = tff.tensorflow.computation(fn, member)
    return tff.federated_computation(
        lambda x: tff.federated_sum(tff.federated_map(local_comp, x)),
        at_clients(member),
    )


def warns_once(lenient, native, comp, argument, match):
    with pytest.warns(FallbackWarning, match=match) as caught:
        for _ in range(2):
            agree(lenient, native, comp, argument)
    [warning] = [w for w in caught if w.category is FallbackWarning]
    assert "tff_xla_bridge" not in warning.filename


def test_a_local_computation_runs_in_tensorflow(lenient, native, bridge):
    comp = mapped(through_png, IMAGE)
    warns_once(lenient, native, comp, IMAGES, "DecodePng, EncodePng")
    with pytest.raises(NotImplementedError, match="DecodePng, EncodePng"):
        run(bridge, comp, IMAGES)
    assert run(bridge, mapped(lambda x: x + 1, np.int32), [1, 2]) == 5


def test_such_a_fallback_has_variables_and_datasets(lenient, native):
    def total(numbers):
        seen = tf.Variable(np.int64(1))

        @tf.function
        def loop():
            for n in numbers:
                seen.assign_add(through_png(tf.fill([1, 1, 1], tf.cast(n, tf.uint8))))
            return seen.read_value()

        return loop()

    clients = [tf.data.Dataset.range(n) for n in (4, 0, 3, 5, 2, 6)]
    warns_once(lenient, native, mapped(total, NUMBERS), clients, "EncodePng")


def test_such_a_fallback_in_an_aggregation(lenient, native):
    add = tff.tensorflow.computation(lambda s, x: s + through_png(x), np.int64, IMAGE)
    merge = tff.tensorflow.computation(lambda a, b: a + b, np.int64, np.int64)
    report = tff.tensorflow.computation(lambda s: s, np.int64)
    comp = tff.federated_computation(
        lambda x: tff.federated_aggregate(x, np.int64(0), add, merge, report),
        at_clients(IMAGE),
    )
    warns_once(lenient, native, comp, IMAGES, "EncodePng")


def test_an_error_in_such_a_fallback(lenient):
    comp = mapped(lambda x: tf.size(tf.io.decode_png(x)), np.str_)
    with pytest.raises(tf.errors.InvalidArgumentError):
        run(lenient, comp, [b"not an image"])
    with pytest.warns(FallbackWarning):
        assert run(lenient, comp, [tf.io.encode_png(IMAGES[0])]) == 4


def test_a_local_computation_that_opens_data_is_no_fallback(bridge, native):
    names = ["ann", "bo"]
    clients = {name: (np.arange(len(name), dtype=np.int64),) for name in names}
    data = tff.simulation.datasets.TestClientData(clients).preprocess(
        lambda d: d.map(lambda x: x)
    )
    total = mapped(lambda numbers: numbers.reduce(np.int64(0), tf.add), NUMBERS)
    comp = tff.simulation.compose_dataset_computation_with_computation(
        data.dataset_computation, total
    )
    assert agree(bridge, native, comp, names) == 4


def test_an_infinite_dataset_runs_on_native(lenient, native, bridge):
    comp = mapped(lambda numbers: numbers.take(5).reduce(np.int64(0), tf.add), NUMBERS)
    clients = [tf.data.Dataset.range(3).repeat().filter(lambda i: i > 0)]
    warns_once(lenient, native, comp, clients, "infinite")
    with pytest.raises(NotImplementedError, match="infinite"):
        run(bridge, comp, clients)


def test_a_second_pass_gets_natives_second_order(lenient, native):
    comp = mapped(
        lambda x: x.repeat(2).reduce(np.int64(0), lambda s, i: 2 * s + i), NUMBERS
    )
    agree(lenient, native, comp, [tf.data.Dataset.range(6)])
    shuffled = [tf.data.Dataset.range(6).shuffle(6, seed=1)]
    warns_once(lenient, native, comp, shuffled, "more than once")


def distinct_in_two_epochs(data):
    both = data.repeat(2).batch(20).enumerate().map(lambda i, x: (2 * i - 1) * x)
    change = both.reduce(np.zeros(20, np.int64), lambda s, x: tf.reshape(s + x, [20]))
    return tf.cast(tf.reduce_any(tf.not_equal(change, 0)), tf.int32)


@pytest.mark.parametrize(
    "randomise",
    [
        lambda d: d.shuffle(20),
        lambda d: d.map(lambda x: x + tf.random.uniform([], 0, 99, tf.int64)),
    ],
)
def test_a_second_pass_draws_anew(lenient, native, randomise):
    comp = mapped(distinct_in_two_epochs, NUMBERS)
    data = [randomise(tf.data.Dataset.range(20))]
    warns_once(lenient, native, comp, data, "more than once")


def test_a_second_pass_reshuffles_what_the_computation_shuffled(lenient, native):
    shuffle = tff.tensorflow.computation(lambda d: d.shuffle(20), NUMBERS)
    rest = mapped(distinct_in_two_epochs, NUMBERS)
    comp = tff.federated_computation(
        lambda x: rest(tff.federated_map(shuffle, x)), at_clients(NUMBERS)
    )
    warns_once(lenient, native, comp, [tf.data.Dataset.range(20)], "more than once")


def test_the_workers_warning_shows_even_when_strict(bridge, native):
    comp = mapped(lambda x: tf.strings.length(x), np.str_)
    warns_once(bridge, native, comp, ["ab", "c"], "is not compiled")


def test_the_workers_error_shows(bridge):
    def checked(x):
        with tf.control_dependencies(
            [tf.debugging.assert_positive(x, message="no way")]
        ):
            return tf.identity(x)

    comp = mapped(checked, np.int32)
    with pytest.raises(ValueError, match=r"(?s)client 1.*no way"):
        run(bridge, comp, [1, -1])
    assert run(bridge, comp, [1, 2]) == 3
