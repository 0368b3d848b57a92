"""TFF's own learning programs, for several rounds, strictly and against native."""

import asyncio
import collections

import databases
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from comparing import agree, assert_same, at_clients, run

TOLERANCE = 1e-4
CLIENTS = [
    tf.data.Dataset.from_tensor_slices(client).batch(4)
    for client in databases.examples(0)
]
SPEC = CLIENTS[0].element_spec
COHORTS = [[0, 1, 2], [3, 1, 0], [2, 3, 1]]
layers = tf.keras.layers


def dense(units, **options):
    initializer = tf.keras.initializers.GlorotUniform(seed=units)
    return layers.Dense(units, kernel_initializer=initializer, **options)


def mlp():
    return [dense(8, activation="relu")]


def cnn():
    initializer = tf.keras.initializers.GlorotUniform(seed=0)
    return [
        layers.Reshape([3, 2, 1]),
        layers.Conv2D(2, 2, padding="same", kernel_initializer=initializer),
        layers.MaxPool2D(),
        layers.Flatten(),
    ]


def model_fn(hidden=mlp):
    stack = [
        layers.InputLayer([databases.FEATURES]),
        *hidden(),
        dense(databases.CLASSES),
    ]
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential(stack),
        loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        input_spec=SPEC,
        metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
    )


def fed_avg(hidden=mlp, aggregator=None):
    sgdm = tff.learning.optimizers.build_sgdm
    algorithms = tff.learning.algorithms
    weighted = not isinstance(aggregator, tff.aggregators.UnweightedAggregationFactory)
    build = (
        algorithms.build_weighted_fed_avg
        if weighted
        else algorithms.build_unweighted_fed_avg
    )
    return build(
        lambda: model_fn(hidden), sgdm(0.1), sgdm(1.0, 0.5), model_aggregator=aggregator
    )


def rounds(process):
    outputs, state = [], process.initialize()
    for cohort in COHORTS:
        outputs.append(process.next(state, [CLIENTS[i] for i in cohort]))
        state = outputs[-1].state
    return outputs


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: fed_avg(cnn), id="cnn"),
        pytest.param(
            lambda: fed_avg(mlp, tff.learning.robust_aggregator()), id="robust"
        ),
    ],
)
def test_fed_avg(bridge, native, make):
    process = make()
    assert_same(run(bridge, rounds, process), run(native, rounds, process), TOLERANCE)


def assert_same_training(got, want, tolerance):
    """Leaves out the aggregator's state, which holds seeds taken from the clock."""
    for own, other in zip(got, want):
        weights = own.state.global_model_weights, other.state.global_model_weights
        assert_same(*weights, tolerance)
        assert_same(own.metrics["client_work"], other.metrics["client_work"], tolerance)
        assert_same(own.state.aggregator, other.state.aggregator, tolerance=np.inf)


def test_differential_privacy(bridge, native):
    factory = tff.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(0.0, 3)
    process = fed_avg(mlp, tff.aggregators.as_weighted_aggregator(factory))
    assert_same(run(bridge, rounds, process), run(native, rounds, process), TOLERANCE)


def test_differential_privacy_adds_new_noise(bridge):
    process = fed_avg(list, tff.learning.dp_aggregator(0.1, 3))
    first, second = (run(bridge, rounds, process)[0].state for _ in range(2))
    kernels = [state.global_model_weights.trainable[0] for state in (first, second)]
    assert 0 < np.abs(kernels[0] - kernels[1]).max() < 0.1


def test_compression(bridge, native):
    # The first kernel is large enough to be quantised, with random rounding.
    process = fed_avg(lambda: [dense(3400)], tff.learning.compression_aggregator())
    got, want = run(bridge, rounds, process), run(native, rounds, process)
    assert_same_training(got, want, 2e-3)


def test_secure_aggregation(bridge):
    process = fed_avg(mlp, tff.learning.secure_aggregator())
    reference = tff.backends.test.create_sync_test_cpp_execution_context()
    got, want = run(bridge, rounds, process), run(reference, rounds, process)
    assert_same(got, want, TOLERANCE)


def test_evaluation(bridge, native):
    process = tff.learning.algorithms.build_fed_eval(model_fn)
    assert_same(run(bridge, rounds, process), run(native, rounds, process), TOLERANCE)


def test_an_algorithm_in_the_style_of_the_tutorials(bridge, native):
    @tff.tensorflow.computation
    def initial():
        return model_fn().trainable_variables

    weights_type = initial.type_signature.result
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(SPEC))

    @tf.function
    def train(model, dataset, weights, optimizer):
        variables = model.trainable_variables
        tf.nest.map_structure(lambda v, w: v.assign(w), variables, weights)
        for batch in dataset:
            with tf.GradientTape() as tape:
                loss = model.forward_pass(batch).loss
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return variables

    @tff.tensorflow.computation(data_type, weights_type)
    def update(dataset, weights):
        return train(model_fn(), dataset, weights, tf.keras.optimizers.SGD(0.05))

    @tff.federated_computation(
        tff.FederatedType(weights_type, tff.SERVER), at_clients(data_type)
    )
    def next_round(weights, data):
        sent = tff.federated_broadcast(weights)
        return tff.federated_mean(tff.federated_map(update, (data, sent)))

    def three_rounds():
        weights = initial()
        for cohort in COHORTS:
            weights = next_round(weights, [CLIENTS[i] for i in cohort])
        return weights

    assert_same(run(bridge, three_rounds), run(native, three_rounds), TOLERANCE)


@pytest.fixture
def current_loop():
    """TFF's training loop needs an event loop, and `asyncio.run` leaves none behind."""
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    yield
    asyncio.set_event_loop(None)
    loop.close()


@pytest.mark.usefixtures("current_loop")
@pytest.mark.parametrize("argument", ["datasets", "ids"])
def test_the_training_loop_over_sql(bridge, native, tmp_path, argument):
    def pipeline(dataset):
        batches = dataset.shuffle(8, seed=3).repeat(2).batch(4)
        scaled = batches.map(lambda b: collections.OrderedDict(x=b["x"] / 2, y=b["y"]))
        return scaled.prefetch(1)

    databases.write(tmp_path / "data.sqlite", databases.examples(1))
    data = databases.client_data(tmp_path / "data.sqlite").preprocess(pipeline)
    process, select = fed_avg(), str
    if argument == "ids":
        process = tff.simulation.compose_dataset_computation_with_learning_process(
            data.dataset_computation, process
        )
    else:
        select = lambda i: data.create_tf_dataset_for_client(str(i))  # noqa: E731

    def train():
        return tff.simulation.run_training_process(
            process, lambda number: list(map(select, COHORTS[number - 1])), len(COHORTS)
        )

    assert_same(run(bridge, train), run(native, train), TOLERANCE)


def test_the_rows_of_a_select_have_a_known_number(compiled, native):
    table_type, keys_type = tff.TensorType(np.float32, [9, 2]), (np.int32, [3])
    row = tff.tensorflow.computation(
        lambda table, key: table[key], table_type, np.int32
    )

    @tff.tensorflow.computation
    def weighted(rows):
        return tf.constant([[1.0, 2.0, 4.0]]) @ rows.batch(3).get_single_element()

    @tff.federated_computation(
        tff.FederatedType(table_type, tff.SERVER),
        tff.FederatedType(keys_type, tff.CLIENTS),
    )
    def comp(table, keys):
        last = tff.federated_value(8, tff.SERVER)
        return tff.federated_map(weighted, tff.federated_select(keys, last, table, row))

    table = np.arange(18, dtype=np.float32).reshape(9, 2)
    agree(compiled, native, comp, table, [np.int32([8, 0, 3]), np.int32([1, 1, 2])])
