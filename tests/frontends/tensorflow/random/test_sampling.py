import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw, random = tf.raw_ops, tf.random
SEED = np.int32([-3, 7])
X = harness.floats(5, 3)

STATELESS = {
    "uniform": lambda s: [
        random.stateless_uniform([3, 3], s, dtype=dtype)
        for dtype in (tf.float16, tf.bfloat16, tf.float32, tf.float64)
    ],
    "normal": lambda s: [
        random.stateless_normal([7], s),
        random.stateless_normal([], s, dtype=tf.float64),
        random.stateless_normal([0, 2], s),
    ],
    "truncated": lambda s: [
        random.stateless_truncated_normal([99], s),
        random.stateless_truncated_normal([99], s, dtype=tf.float64),
    ],
    "integers": lambda s: [
        random.stateless_uniform([5], s, -(2**31), 2**31 - 5, tf.int32),
        random.stateless_uniform([5], s, -4, 2**40, tf.int64),
        random.stateless_uniform([5], s, None, None, tf.uint32),
        random.split(tf.cast(s, tf.int64), 2),
    ],
    "first versions": lambda s: [
        raw.StatelessRandomUniform(shape=[7], seed=s),
        raw.StatelessRandomNormal(shape=[7], seed=s),
        raw.StatelessTruncatedNormal(shape=[99], seed=s),
        raw.StatelessRandomUniformInt(shape=[5], seed=s, minval=1, maxval=9),
        raw.StatelessRandomUniformFullInt(shape=[5], seed=s),
        raw.StatelessRandomGetKeyCounterAlg(seed=s),
        raw.StatelessRandomGetAlg(),
    ],
    "gamma": lambda s: [
        random.stateless_gamma([50, 4], s, [0.2, 1.0, 1.01, 30.0]),
        raw.StatelessRandomGammaV2(shape=[50, 4], seed=s, alpha=[0.5, 1.0, 2.0, 3.0]),
    ],
    "poisson": lambda s: random.stateless_poisson([99, 5], s, [0, 0.5, 9.9, 10, 1e4]),
    "binomial": lambda s: random.stateless_binomial(
        [50, 3, 5], s, [[0.0], [25.0], [900.0]], [0, 0.1, 0.5, 0.95, 1]
    ),
}


# Each sampler is a jitted function of its own. A compiled graph would compile it again
# for each op, but stepwise the ops and tests that ask for the same shape share it.
@harness.parametrize("name", STATELESS, quick=["poisson"])
def test_stateless_ops_give_the_same_bits(name):
    harness.check_stepwise(STATELESS[name], SEED, traces=True)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_padding():
    def fn(x, seed):
        return (
            random.stateless_uniform(tf.shape(x), seed),
            random.stateless_normal([tf.shape(x)[0], 2, 2], seed),
            random.stateless_truncated_normal([2, tf.shape(x)[0]], seed),
            random.stateless_categorical(x, 3, seed),
            random.experimental.stateless_shuffle(x, seed),
        )

    harness.check_unoptimised(fn, X, SEED, batched=[0])


@pytest.mark.slow
def test_seeded_ops_give_the_bits_of_a_new_session():
    def fn(x):
        seeds = {"seed": 5, "seed2": -1}
        return (
            raw.RandomUniform(shape=[7], dtype=tf.float32, **seeds),
            raw.RandomStandardNormal(shape=[7], dtype=tf.float32, **seeds),
            raw.TruncatedNormal(shape=[99], dtype=tf.float32, **seeds),
            raw.RandomUniformInt(shape=[5], minval=0, maxval=9, **seeds),
            raw.RandomGamma(shape=[50], alpha=[0.5, 1.0, 2.0, 3.0], **seeds),
            raw.RandomPoissonV2(shape=[99], rate=[1.0, 2, 3, 40, 50], **seeds),
            raw.Multinomial(logits=x, num_samples=3, **seeds),
            raw.RandomShuffle(value=x, **seeds),
        )

    harness.check_stepwise(fn, X, traces=True)


@pytest.mark.slow
def test_a_seeded_op_advances_in_a_loop():
    def fn(x, steps):
        def step(i, x):
            noise = random.uniform(tf.shape(x), seed=11)
            return i + 1, random.shuffle(x, seed=12) * 2 + noise

        return tf.while_loop(lambda i, _: i < steps, step, (0, x), None, 1)[1]

    harness.check(fn, X, np.int32(3))


@pytest.mark.slow
def test_a_seeded_op_advances_along_a_dataset():
    def fn(x):
        noisy = tf.data.Dataset.from_tensor_slices(x).map(
            lambda row: row + random.uniform([3], seed=11)
        )
        return noisy.reduce(x[0], lambda total, row: 2 * total + row)

    harness.check(fn, X)


@pytest.mark.slow
def test_generators():
    def run(draw):
        generator = random.Generator.from_state([-9, 2, 3], "philox")
        return draw(generator)

    @tf.function(autograph=False)
    def draw(generator):
        first = generator.uniform([3])
        raw.RngSkip.__wrapped__(generator.state.handle, np.int64(1), np.int64(5))
        return [first, generator.uniform([3]), generator.state.read_value()]

    expected = [x.numpy() for x in run(draw)]
    with tf.Graph().as_default() as graph:
        outputs = run(draw)
        start = tf.compat.v1.global_variables_initializer()
    local_comp = harness.load(harness.graph_to_proto(graph, [], outputs, start.name))
    harness.assert_same(harness.compiled(local_comp, []), expected)


@pytest.mark.slow
def test_unseeded_ops_differ_between_nodes_and_calls():
    def fn(x):
        entropy = tf.cast(raw.NonDeterministicInts(shape=[999]), tf.float32)
        return random.normal([999]), random.normal([999]), entropy, random.shuffle(x)

    x = np.arange(20)
    local_comp = harness.load(harness.to_proto(fn, [x], batched=[0]))
    a, b, c, shuffled = harness.compiled(local_comp, [x], batched=[0])
    again, *_ = harness.stepwise(local_comp, [x])
    assert np.abs(np.corrcoef([a, b, c, again]) - np.eye(4)).max() < 0.2
    assert abs(a.mean()) < 0.2 and abs(a.std() - 1) < 0.2
    assert sorted(shuffled) == list(x) != list(shuffled)


@pytest.mark.slow
def test_threefry_is_an_error():
    def fn(seed):
        return random.stateless_uniform([7], seed, alg="threefry")

    harness.check_raises(fn, SEED, match="Unsupported algorithm")


@pytest.mark.slow
def test_an_empty_range_is_an_error():
    def fn(high):
        return random.stateless_uniform([5], SEED, 3, high, tf.int32)

    harness.check_raises(fn, np.int32(3), match="minval < maxval")
