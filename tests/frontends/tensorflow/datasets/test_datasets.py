import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
Dataset = tf.data.Dataset
X = harness.ints(0, 50, 7, dtype=np.int64)


def digest(state, element):
    """Depends on the order of the elements, their shapes and their values."""
    for x in tf.nest.flatten(element):
        x = tf.cast(x, tf.int64)
        weights = tf.range(tf.size(x, tf.int64), dtype=tf.int64) + 2
        total = tf.reduce_sum(tf.reshape(x, [-1]) * weights)
        state = (state * 31 + total + tf.size(x, tf.int64)) % 1_000_003
    return state


def check(pipeline, **options):
    def fn(x):
        return pipeline(Dataset.from_tensor_slices(x)).reduce(np.int64(1), digest)

    harness.check(fn, X, **options)


COMPILED = {
    "map_batch": lambda d: d.map(lambda x: (x, x * 2)).batch(3).prefetch(1).cache(),
    "drop_remainder": lambda d: d.batch(3, drop_remainder=True),
    "filter_enumerate": lambda d: d.filter(lambda x: x % 2 < 1).enumerate(5),
    "unbatch": lambda d: d.batch(3).map(lambda x: x - tf.reduce_max(x)).unbatch(),
    "endless": lambda d: d.repeat().skip(3).batch(2).take(6),
    "shard_concatenate": lambda d: d.shard(3, 1).batch(2).concatenate(d.batch(3)),
    "zip_out_of_step": lambda d: Dataset.zip(b := d.batch(3), b.skip(1)),
    "rebatch": lambda d: d.batch(3).rebatch(2),
    "rebatch_whole": lambda d: d.batch(2).rebatch(3, drop_remainder=True),
    "random": lambda d: Dataset.zip(d, Dataset.random(3)).repeat(2),
    "random_anew": lambda d: Dataset.zip(d, Dataset.random(3, True)).repeat(2),
    "masked_batches": lambda d: d.batch(3).map(lambda x: x[x > 20]).padded_batch(2),
    "flat_map": lambda d: d.batch(3).flat_map(Dataset.from_tensor_slices).repeat(2),
    "padded_batch": lambda d: d.batch(3).padded_batch(2, padding_values=np.int64(9)),
    "padded_shape": lambda d: d.batch(3).padded_batch(2, [4], drop_remainder=True),
    "scan": lambda d: d.scan(np.int64(0), lambda s, x: (s + x, s)).batch(2),
    "scan_take_while": lambda d: d.scan(
        np.int64(0), lambda s, x: (s + x, s)
    ).take_while(lambda x: x < 60),
    "take_while": lambda d: (
        Dataset.range(9, 0, -2).take_while(lambda x: x > 3).batch(2)
    ),
    "seeded_shuffle": lambda d: d.shuffle(4, seed=3).repeat(3).batch(4),
    "fixed_shuffle": lambda d: d.shuffle(99, 3, reshuffle_each_iteration=False).repeat(
        2
    ),
}


@harness.parametrize(
    "name",
    COMPILED,
    quick=["map_batch", "filter_enumerate", "zip_out_of_step", "fixed_shuffle"],
)
def test_compiled(name):
    check(COMPILED[name])


STEPWISE = {
    "interleave": lambda d: d.interleave(lambda x: Dataset.range(x % 5), 3, 2),
    "window": lambda d: d.window(3, 2, 2).flat_map(lambda w: w.batch(3)),
    "group": lambda d: d.group_by_window(lambda x: x % 3, lambda _, w: w.batch(2), 2),
    "unique": lambda d: d.map(lambda x: x % 4).unique(),
    "ragged": lambda d: d.map(lambda x: tf.range(abs(x))).padded_batch(3),
    "sample": lambda d: Dataset.sample_from_datasets([d, d.take(2)], [0.3, 0.7], 1),
    "choose": lambda d: Dataset.choose_from_datasets(
        [d, d.take(2)], Dataset.range(2).repeat()
    ),
    "sparse_elements": lambda d: (
        d.map(lambda x: tf.sparse.from_dense(tf.range(x % 4 + 1)))
        .batch(3)
        .unbatch()
        .batch(2)
        .map(tf.sparse.to_dense)
    ),
    "ragged_elements": lambda d: (
        d.map(lambda x: tf.range(x % 4))
        .ragged_batch(3)
        .batch(2)
        .unbatch()
        .map(lambda x: x.to_tensor(-1))
    ),
    "endless_shuffle": lambda d: d.shuffle(4, seed=1).repeat().take(20),
}


@harness.parametrize("name", STEPWISE, quick=["interleave", "ragged_elements"])
def test_stepwise(name):
    check(STEPWISE[name], compiles=False)


@pytest.mark.slow
def test_rows_of_a_bounded_length_compile():
    check(lambda d: d.map(lambda x: tf.range(x % 4)).padded_batch(3))


@harness.parametrize("limit", [None, 10**4])
@harness.parametrize("start", [iter, lambda dataset: dataset])
def test_for_loops(start, limit):
    @tf.function
    def fn(x):
        state = tf.constant(1, tf.int64)
        for batch in start(Dataset.from_tensor_slices(x).batch(3)):
            state = digest(state, batch)
        return state

    @tf.function
    def with_break(x):
        state = tf.constant(1, tf.int64)
        for batch in start(Dataset.from_tensor_slices(x).batch(3)):
            state = digest(state, batch)
            if state > limit:
                break
        return state

    # Traced here, since the harness turns AutoGraph off.
    harness.check((with_break if limit else fn).get_concrete_function(X), X)


@pytest.mark.slow
def test_single_elements_and_cardinality():
    def fn(x):
        data = Dataset.from_tensor_slices(x)
        batches = iter(data.batch(4))
        sums = [digest(np.int64(1), next(batches)) for _ in range(2)]
        counts = [
            d.cardinality() for d in (data, data.repeat(), data.filter(lambda x: x > 0))
        ]
        return sums, counts, data.batch(100).get_single_element()

    harness.check(fn, X, batched=[0])


@pytest.mark.slow
def test_each_iteration_reshuffles():
    def fn(x):
        data = Dataset.from_tensor_slices(x).shuffle(7, seed=5)
        return data.reduce(data.reduce(np.int64(1), digest), digest)

    harness.check(fn, X)


@pytest.mark.slow
def test_a_filter_and_its_consumer_see_the_same_random_element():
    def fn():
        draws = Dataset.range(64).map(lambda _: tf.random.uniform([]))
        return draws.filter(lambda x: x > 0.5).reduce(1.0, tf.minimum)

    local_comp = harness.load(harness.to_proto(fn, []))
    assert 0.5 < harness.compiled(local_comp, [])[0] < 1


def test_reading_past_the_end_raises():
    def fn(x):
        return next(iter(Dataset.from_tensor_slices(x).skip(7)))

    harness.check_raises(fn, X, match="End of sequence")
