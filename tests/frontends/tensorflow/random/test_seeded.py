"""Seeded stateful random ops, against a TensorFlow session that is run repeatedly."""

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests.frontends.tensorflow import harness

tf = harness.tf
graphs = pytest.importorskip("tests.search.tensorflow_programs.graphs")
Dataset = tf.data.Dataset
CLIENTS = fl.FederatedType(np.int32, fl.CLIENTS)


def draw(*_):
    return tf.random.uniform([], 0, 2**30, tf.int32, seed=7)


def total(numbers):
    return numbers.reduce(0, lambda s, n: 3 * s + n)


def looped(x):
    def step(i, s):
        return i + 1, 3 * s + draw()

    return tf.while_loop(lambda i, _: i < x + 2, step, (0, 0), None, 1)[1]


def session(fn, runs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as running:
        x = tf.compat.v1.placeholder(tf.int32, [])
        result = tf.function(fn, autograph=False)(x)
        return [running.run(result, {x: 0}) for _ in range(runs)]


def on_clients(fn):
    local_comp = graphs.leaf(fn, np.int32)
    return fl.federated_computation(lambda x: fl.federated_map(local_comp, x), CLIENTS)


STEPWISE = pytest.param("stepwise", marks=pytest.mark.slow)
# Without clients there are no chunks, so that way would only compile the same again.
without_clients = pytest.mark.parametrize(
    "context", ["compiled", STEPWISE], indirect=True
)


@pytest.fixture(params=["compiled", "chunked", STEPWISE])
def context(request):
    made = tff_xla.create_sync_local_xla_execution_context(
        chunk_size=2 if request.param == "chunked" else None
    )
    with (
        fl.framework.get_context_stack().install(made),
        jax.disable_jit(request.param == "stepwise"),
    ):
        yield


def two_calls(_):
    inner = tf.function(draw, autograph=False)
    return tf.stack([inner(), inner()])


def two_iterations(_):
    numbers = Dataset.range(2).map(draw)
    return tf.stack([total(numbers), total(numbers)])


def two_iterators(_):
    numbers = Dataset.range(2).map(draw)
    first, second = iter(numbers), iter(numbers)
    return tf.stack([next(first), next(second), next(first)])


EXACT = {
    "uniform": draw,
    "shuffle": lambda _: tf.random.shuffle(tf.range(9), seed=3),
    "two calls": two_calls,
    "reduce": lambda _: Dataset.range(2).reduce(0, lambda s, _: 3 * s + draw()),
    "two iterations": two_iterations,
}


@without_clients
@harness.parametrize("name", EXACT)
def test_each_call_goes_on_as_in_a_session(context, name):
    local_comp = graphs.leaf(EXACT[name], np.int32)
    np.testing.assert_array_equal(
        [local_comp(0) for _ in range(4)], session(EXACT[name], 4)
    )


@pytest.mark.slow
def test_each_iterator_starts_afresh():
    harness.check(two_iterators, np.int32(0), compiles=False)


def test_clients_take_turns(context):
    program = on_clients(draw)
    draws = [x for count in (3, 3, 3, 3, 2) for x in program([0] * count)]
    np.testing.assert_array_equal(draws, session(draw, 14))


@pytest.mark.slow
def test_a_loop_draws_anew_for_each_client_and_call(context):
    program = on_clients(looped)
    draws = np.ravel([program([0] * 3) for _ in range(2)])
    assert draws[0] == session(looped, 1)[0]
    assert len(set(draws)) == 6


@pytest.mark.slow
@without_clients
def test_each_use_of_a_local_computation_draws_anew(context):
    local_comp = graphs.leaf(draw, np.int32)
    add = graphs.leaf(lambda s, n: s ^ draw(), np.int32, np.int32)

    @fl.federated_computation(np.int32, fl.SequenceType(np.int32))
    def program(x, numbers):
        first = local_comp(x)
        return first, local_comp(first), fl.sequence_reduce(numbers, x, add)

    draws = np.ravel([tuple(program(0, [1, 2])) for _ in range(2)])
    assert len({0, *draws}) == 7


@pytest.mark.slow
def test_verify_follows_the_turns():
    program = on_clients(draw)
    draws = [x for _ in range(2) for x in tff_xla.verify(program, [0] * 3)]
    np.testing.assert_array_equal(draws, session(draw, 6))


def test_a_function_from_to_jax_never_repeats_the_numbers(compiled):
    local_comp = graphs.leaf(draw, np.int32)
    function = tff_xla.to_jax(local_comp)
    assert [function(0) for _ in range(3)] == session(draw, 3)
    with pytest.raises(TypeError, match="takes_key=True"):
        jax.jit(function)(0)
    keyed = tff_xla.to_jax(local_comp, takes_key=True)
    keys = jax.vmap(jax.random.key)(np.array([0, 1, 0]))
    a, b, again = jax.lax.map(lambda key: keyed(key, 0), keys).tolist()
    assert a == again != b


def test_seeded_first_weights_that_are_overwritten_need_no_key(compiled):
    def train(x):
        with tf.init_scope():
            weight = tf.compat.v1.Variable(draw(), use_resource=True)
        with tf.control_dependencies([weight.initializer]):
            assigned = weight.assign(x)
        with tf.control_dependencies([assigned]):
            return Dataset.range(3).reduce(0, lambda s, _: s + weight.read_value())

    assert jax.jit(tff_xla.to_jax(graphs.leaf(train, np.int32)))(5) == 15
