"""A computation that is built again runs on the program of an earlier build."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, at_clients, on_clients, run

from tff_xla_bridge._src import wire

NUMBERS = tff.SequenceType(np.int64)
CLIENTS = [tf.data.Dataset.range(n) for n in (3, 5)]


@pytest.fixture
def sent(monkeypatch):
    """Lists the computations that the worker is given, each of which it compiles."""
    protos, send = [], wire.send

    def counting(stream, message):
        if message.get("proto") is not None:
            protos.append(message["computation"])
        send(stream, message)

    monkeypatch.setattr(wire, "send", counting)
    return protos


def everywhere(rate, number):
    """It has constants in the graph, a branch, a loop, a map and a reduction."""

    @tf.function
    def train(numbers):
        total = tf.constant([rate, 1.0])
        for _ in tf.range(2):
            if total[1] > 0:
                total *= rate
        scaled = numbers.map(lambda i: tf.cast(i + number, tf.float32))
        return scaled.reduce(total, lambda s, x: s + rate * x)

    local_comp = tff.tensorflow.computation(lambda x: train(x) - rate, NUMBERS)
    return tff.federated_computation(
        lambda x: (
            tff.federated_sum(tff.federated_map(local_comp, x)),
            tff.federated_value(np.float32(rate), tff.SERVER),
        ),
        at_clients(NUMBERS),
    )


def test_other_names_cost_nothing_and_other_constants_one_program(
    compiled, native, sent
):
    counts = []
    for rate, number in (0.5, 1), (0.5, 1), (0.25, 2), (-2.0, 3), (0.5, 1):
        agree(compiled, native, everywhere(rate, number), CLIENTS)
        counts.append(len(sent))
    assert counts == [1, 1, 2, 2, 2]


def test_an_evaluation_with_new_initialisers(compiled, native, sent):
    data = [
        tf.data.Dataset.from_tensors((np.ones([2, 3], "f4"), np.ones([2, 1], "f4")))
    ]

    def model():
        layers = [tf.keras.Input([3]), tf.keras.layers.Dense(1, use_bias=False)]
        loss = tf.keras.losses.MeanSquaredError()
        network = tf.keras.Sequential(layers)
        return tff.learning.models.from_keras_model(network, loss, data[0].element_spec)

    for value in range(3):
        process = tff.learning.algorithms.build_fed_eval(model)
        weights = tff.learning.models.ModelWeights([np.full([3, 1], value, "f4")], [])
        state = run(native, process.initialize)
        state = run(native, process.set_model_weights, state, weights)
        work = run(compiled, process.next, state, data).metrics["client_work"]
        assert work["eval"]["current_round_metrics"]["loss"] == (3 * value - 1) ** 2
    assert len(sent) == 2


def test_a_size_stays_constant(compiled, sent):
    def build(size, rate):
        return on_clients(
            lambda x: tf.reduce_sum(tf.fill([size], x)) * rate, np.float32
        )

    for size, rate in (2, 1.0), (3, 1.0), (3, 2.0), (3, 4.0), (2, 1.0):
        assert run(compiled, build(size, rate), [3.0]) == [3 * size * rate]
    assert len(sent) == 4  # Each size, one attempt to serve both, and any rate.


def test_what_differs_otherwise_is_not_shared(compiled):
    for fn, expected in [
        (lambda x: x - x * x, -6),
        (lambda x: x * x - x, 6),
        (lambda x: tf.cumsum([x, x], exclusive=True)[1], 3),
        (lambda x: tf.cumsum([x, x], exclusive=False)[1], 6),
    ]:
        assert run(compiled, on_clients(tf.function(fn), np.int32), [3]) == [expected]


@pytest.mark.filterwarnings("ignore::tff_xla_bridge.FallbackWarning")
@pytest.mark.parametrize(
    "zero", [tf.zeros_like, lambda x: tf.strings.length(tf.as_string(x)) - 1]
)
def test_each_build_starts_its_seeded_draws_afresh(lenient, sent, zero):
    def build(shift):
        def draw(x):
            return tf.random.uniform([], 0, 2**20, tf.int32, seed=7) + zero(x) + shift

        return on_clients(tf.function(draw), np.int32)

    builds = {shift: build(shift) for shift in (1, 2, 3)}
    first, second = (
        {run(lenient, comp, [0])[0] - shift for shift, comp in builds.items()}
        for _ in range(2)
    )
    assert len(first) == len(second) == 1
    assert first != second
    assert len(sent) == 2
