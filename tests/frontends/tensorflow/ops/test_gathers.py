"""Gathers, scatters, rankings and selections."""

import numpy as np
import pytest

from tests.frontends.tensorflow import harness
from tests.frontends.tensorflow.harness import floats, ints

tf = harness.tf
raw = tf.raw_ops
WORDS = np.array([[b"a", b"", b"c\0"], [b"d", b"a", b"f"]], object)


@harness.parametrize(("rows", "dtype"), [(3, "i8"), (0, "i4")])
def test_gathers(rows, dtype):
    def fn(x, table, i):
        return (
            tf.gather(table, i),
            raw.Gather(params=table, indices=i),
            tf.gather(table, i, axis=-1),
            tf.gather(table, tf.cast(i, tf.int16)),
            tf.gather(x, i, batch_dims=1),
            tf.gather(x, i, axis=2, batch_dims=-1),
            tf.gather(x, 1, axis=1),
            tf.gather_nd(table, i),
            tf.gather_nd(table > 0, i[:, :1]),
            tf.gather_nd(table, i[:, :0]),
            tf.gather_nd(x, i, batch_dims=1),
            tf.one_hot(i - 1, 2),
            tf.one_hot(tf.cast(i, tf.uint8), 300, True, False, axis=1),
            tf.one_hot(i, tf.shape(x)[0]),
        )

    i = ints(0, 4, rows, 2, dtype=dtype)
    harness.check_unoptimised(fn, floats(rows, 4, 5), floats(4, 6), i, batched=[0, 2])


@harness.parametrize(("rows", "dtype"), [(9, "f4"), (9, "i8"), (0, "f4")])
def test_scatters_with_repeated_indices(rows, dtype):
    def fn(x, i, updates):
        names = "update", "add", "sub", "min", "max"
        return (
            [getattr(tf, f"tensor_scatter_nd_{n}")(x, i, updates) for n in names],
            tf.scatter_nd(i, updates, [2, 3, 4]),
            tf.scatter_nd(i, updates > 0, [2, 3, 4]),
            tf.scatter_nd(i[:, :1], updates, [2, 4]),
        )

    x, updates = ((floats(*s) * 9).astype(dtype) for s in [(2, 3, 4), (rows, 4)])
    harness.check_unoptimised(fn, x, ints(0, 2, rows, 2), updates, batched=[1, 2])


@harness.parametrize("index", [3, -1])
@harness.parametrize(
    "fn",
    [
        tf.gather,
        tf.gather_nd,
        lambda x, i: tf.scatter_nd(i, x[:1], [3]),
        lambda x, i: tf.tensor_scatter_nd_update(x, i, x[:1]),
        lambda x, i: tf.unravel_index(i[0], [3, 1]),
    ],
)
def test_an_index_out_of_range_raises(fn, index):
    harness.check_raises(fn, floats(3), np.int32([[index]]), match="An index")


@pytest.mark.slow
def test_bad_indices_can_be_ignored():
    def fn(x, i):
        policy = {"bad_indices_policy": "IGNORE"}
        return tf.gather_nd(x, i, **policy), tf.scatter_nd(i, x, [3], **policy)

    harness.check(fn, floats(3), np.int32([[-1], [1], [3]]))


@pytest.mark.slow
def test_strings():
    def fn(x):
        return (
            tf.gather(x, [2, 0], axis=1),
            tf.gather(x[0], 2),
            tf.gather_nd(x, [[1, 2]]),
            tf.tensor_scatter_nd_update(x, [[0]], x[1:]),
            tf.scatter_nd([[2], [2]], x, [3, 3]),
            tf.one_hot([1, 5], 2, "on", "off"),
            tf.unique_with_counts(tf.reshape(x, [-1])),
            raw.ListDiff(x=x[0], y=x[1]),
            tf.dynamic_partition(x, [1, 0], 3),
            tf.dynamic_stitch([1, 0], [x[0], x[1]]),
        )

    harness.check(fn, WORDS)
    harness.check(tf.gather, WORDS, np.int32([1, 1]), compiles=False)


@harness.parametrize(("rows", "dtype"), [(4, "f4"), (4, "i8"), (0, "f4")])
def test_rankings_with_ties(rows, dtype):
    def fn(x, targets):
        return (
            tf.math.top_k(x, 3),
            tf.math.top_k(x, 1, index_type=tf.int64),
            tf.math.top_k(x, 0),
            tf.argsort(targets),
            tf.math.in_top_k(targets, tf.cast(x, tf.float32), 2),
            raw.InTopK(predictions=tf.cast(x, tf.float32), targets=targets, k=4),
            [raw.NthElement(input=x, n=1, reverse=r) for r in (False, True)],
        )

    x = ints(-1, 2, rows, 6).astype(dtype)
    x[:1] = [-0.0, 0.0, -0.0, -1, 0.0, -1]
    harness.check_unoptimised(fn, x, ints(-1, 7, rows), batched=[0, 1])


@pytest.mark.slow
def test_scores_that_are_not_finite_are_never_in_the_top():
    scores = np.float32([[1, np.nan], [np.inf, 0], [1, -np.inf], [1, 0]])
    harness.check(lambda x: tf.math.in_top_k([0] * 4, x, 1), scores)


@pytest.mark.slow
@pytest.mark.parametrize("x", [[2, 0, np.nan, 2, -0.0, np.nan, 1, 1], []])
def test_sizes_that_depend_on_data(x):
    def fn(x):
        pairs = tf.reshape(tf.cast(x > 0, tf.int32), [-1, 2])
        return (
            [tf.where(y) for y in (x, pairs)],
            tf.unique(x),
            tf.unique_with_counts(x, tf.int64),
            raw.UniqueV2(x=pairs, axis=[0]),
            raw.UniqueWithCountsV2(x=pairs, axis=[0]),
            raw.ListDiff(x=x, y=x[1:3]),
            tf.dynamic_partition(x, tf.cast(x > 0, tf.int32), 2),
        )

    harness.check(fn, np.float32(x), compiles=False)


@pytest.mark.slow
def test_evenly_spaced_numbers():
    def fn(x):
        return [raw.LinSpace(start=x[0], stop=x[1], num=n) for n in (1, 7)]

    harness.check(fn, floats(2))


@pytest.mark.slow
def test_fixed_partitions_compile():
    def fn(x):
        indices = [tf.constant([[3], [0]]), tf.constant([1, 2]), tf.constant(0)]
        return (
            tf.dynamic_partition(x, [1, 0, 1], 3),
            tf.dynamic_stitch(indices, [x[:2, None], x[1:], x[2]]),
            raw.ParallelDynamicStitch(indices=[[2, 0, 1]], data=[x]),
            tf.unravel_index(tf.argmax(x, 1), tf.constant([2, 1, 2], tf.int64)),
        )

    harness.check(fn, floats(3, 4))
