"""A dataset that one graph shuffles has a new order in each pass of a later one."""

import federated_language as fl
import jax
import numpy as np
import pytest
from federated_language.proto import computation_pb2

import tff_xla
from tests.frontends.tensorflow import harness
from tests.programs import at_clients

tf = harness.tf
NUMBERS = fl.SequenceType(np.int64)
CLIENTS = [np.arange(9), np.arange(3, 7), np.arange(0)]


def computation(fn):
    """Returns what TFF makes of a function of a dataset of numbers."""
    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(tf.variant, [])
        data = tf.data.experimental.from_variant(given, tf.TensorSpec([], tf.int64))
        result = fn(data)
        if is_dataset := isinstance(result, tf.data.Dataset):
            result = tf.data.experimental.to_variant(result)
        start = tf.compat.v1.global_variables_initializer()
    result_type = NUMBERS if is_dataset else fl.TensorType(np.int64)
    signature = fl.FunctionType(NUMBERS, result_type)
    proto = computation_pb2.Computation(type=signature.to_proto())
    body = proto.tensorflow
    body.graph_def.Pack(graph.as_graph_def())
    body.initialize_op = start.name
    body.parameter.sequence.variant_tensor_name = given.name
    if is_dataset:
        body.result.sequence.variant_tensor_name = result.name
    else:
        body.result.tensor.tensor_name = result.name
    return fl.framework.ConcreteComputation.from_proto(proto)


def chain(*parts):
    @fl.federated_computation(at_clients(NUMBERS))
    def each(x):
        for part in parts:
            x = fl.federated_map(part, x)
        return x

    return each


def digest(data, start=0):
    return data.reduce(tf.cast(start, tf.int64), lambda s, x: (31 * s + x) % 99991)


def twice(data):
    return digest(data, digest(data))


@tf.function
def epochs(data):
    total = tf.constant(0, tf.int64)
    for _ in tf.range(3):
        total = digest(data, total)
    return total


@tf.function
def shuffled(data):
    return data.shuffle(9, seed=3)


def doubled(data):
    return data.map(lambda x: 2 * x)


def shifted(data):
    shift = tf.Variable(np.int64(5))
    return data.map(lambda x: x + shift)


def twice_with_a_variable(data):
    return twice(data) + tf.Variable(np.int64(70))


@harness.parametrize(
    "functions",
    [
        (shuffled, doubled, twice),
        (shuffled, epochs),
        (shuffled, lambda d: digest(d.repeat(2))),
        (shuffled, lambda d: d.repeat(2), doubled, digest),
        (shuffled, shifted, twice_with_a_variable),
    ],
)
@pytest.mark.parametrize("stepwise", [False, True])
def test_each_pass_has_tensorflows_order(functions, stepwise, compiled):
    def expected(x):
        x = tf.data.Dataset.from_tensor_slices(x)
        for fn in functions:
            x = fn(x)
        return int(x)

    each = chain(*map(computation, functions))
    with jax.disable_jit(stepwise):
        got = each(CLIENTS)
    assert list(map(int, got)) == list(map(expected, CLIENTS))


@pytest.mark.parametrize("stepwise", [False, True])
def test_a_seeded_shuffle_outside_a_function_restarts_in_each_reduce(
    stepwise, compiled
):
    """The numbers are those of TFF 0.87's native runtime."""

    def shuffle(data):
        return data.shuffle(9, seed=3)

    def second_epochs(data):
        def digits():
            return data.repeat(2).skip(9).reduce(np.int64(1), lambda n, x: 10 * n + x)

        return digits() + digits()

    whole = computation(lambda data: second_epochs(shuffle(data)))
    for parts in [whole], [computation(shuffle), computation(second_epochs)]:
        with jax.disable_jit(stepwise):
            assert chain(*parts)([np.arange(9)])[0] == 2 * 1043851726


@harness.parametrize(
    "randomise",
    [
        lambda d: d.shuffle(30),
        lambda d: d.map(lambda x: x + tf.random.uniform([], 0, 999, tf.int64)),
    ],
)
def test_each_pass_draws_anew_without_a_seed(randomise, compiled):
    difference = computation(lambda d: digest(d) - digest(d))
    assert any(chain(computation(randomise), difference)([np.arange(30)] * 3))


def test_passes_that_would_be_alike_are_refused(compiled):
    first, last = computation(shuffled), computation(twice)
    in_jax = tff_xla.computation(lambda xs: xs.take(5), NUMBERS)
    draws = computation(lambda d: d.skip(tf.random.uniform([], 0, 2, tf.int64)))
    for between in in_jax, draws:
        with pytest.raises(NotImplementedError, match="computation that reads it"):
            chain(first, between, last)(CLIENTS)
    assert chain(first, in_jax, computation(digest))([[7]])[0] == 7
