import itertools

import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw = tf.raw_ops
X = harness.floats(5, 3)
HOLES = np.float32([[1, np.nan, 3], [np.nan, -np.inf, -np.inf], [np.nan, np.inf, 2]])
INPUTS = {
    "float32": X,
    "float16": np.float16([[1, 2], [0.5, -4]]),
    "int32": harness.ints(-9, 9, 5, 3),
    "int8": np.int8([[100, 101], [-128, -3]]),
    "not finite": HOLES,
    "no floats": np.zeros((0, 2), np.float32),
    "no integers": np.zeros((0, 2), np.int64),
}


@harness.parametrize("name", INPUTS)
def test_reductions(name):
    def fn(x):
        ops = [raw.Sum, raw.Mean, raw.Prod, raw.Max, raw.Min]
        ops += [raw.EuclideanNorm] * (name == "float32")
        cases = [(op, x) for op in ops] + [(raw.All, x > 0), (raw.Any, x > 0)]
        return [
            op(input=y, axis=np.int32(axis), keep_dims=axis == -1)
            for op, y in cases
            for axis in (0, -1, [])[: 3 if name == "float32" else 1]
        ]

    harness.check_compiled(
        fn, INPUTS[name], batched=[0] * (name in ("float32", "int32"))
    )


@pytest.mark.slow
@pytest.mark.parametrize("x", [X, HOLES, INPUTS["int32"], X > 0])
def test_positions_of_extremes(x):
    def fn(x):
        return tf.argmax(x, 0), tf.argmin(x, 0), tf.argmax(x, -1, tf.int32)

    harness.check_compiled(fn, x, batched=[0])


@pytest.mark.slow
def test_cumulative_ops():
    def fn(x):
        return [
            op(x=x, axis=axis, exclusive=exclusive, reverse=reverse)
            for op, axis in ((raw.Cumsum, 0), (raw.Cumprod, -1))
            for exclusive, reverse in itertools.product([False, True], repeat=2)
        ], tf.math.cumulative_logsumexp(x, exclusive=True)

    harness.check_compiled(fn, X, batched=[0])
    harness.check_compiled(fn, X[:0])


KINDS = ("Sum", "Prod", "Max", "Min")
SORTED = np.int32([0, 0, 2, 2, 3])
ROWS = np.int32([4, 1, 1, 0, 2])


@harness.parametrize("x", [X, HOLES, INPUTS["int32"], X[:0]])
def test_unsorted_segments(x):
    def fn(x, ids):
        ops = [getattr(raw, f"UnsortedSegment{kind}") for kind in KINDS]
        return [op(data=x, segment_ids=ids, num_segments=4) for op in ops]

    harness.check_compiled(
        fn, x, np.int64([2, -1, 0, 2, 2])[: len(x)], batched=[0, 1] * (x is X)
    )


@pytest.mark.slow
def test_sorted_segments():
    def fn(x, n):
        ops = [getattr(raw, f"Segment{kind}") for kind in (*KINDS, "Mean")]
        return [op(data=y, segment_ids=SORTED) for op in ops for y in (x, n)]

    harness.check_compiled(fn, X, INPUTS["int32"])
    harness.check(tf.math.segment_sum, X, SORTED, compiles=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Sum", "Mean", "SqrtN"])
def test_sparse_segments(kind):
    def fn(x, rows):
        def op(suffix):
            return getattr(raw, f"SparseSegment{kind}{suffix}").__wrapped__

        return (
            op("")(x, rows, SORTED),
            op("WithNumSegments")(x, rows, SORTED, 6),
            op("Grad")(x[:4], rows, SORTED, 6),
            op("GradV2")(x[:4], ROWS, SORTED, 6),
        )

    harness.check_compiled(fn, X, ROWS)


@pytest.mark.slow
def test_counts():
    def fn(n, w):
        def dense(x, weights, **kwargs):
            return raw.DenseBincount(input=x, size=4, weights=weights, **kwargs)

        return (
            tf.math.bincount(n, minlength=3, maxlength=3),
            raw.Bincount(arr=n, size=7, weights=w),
            dense(n, w),
            dense(n, w[:0, 0], binary_output=True),
            dense(n[:, 0], w[:0, 0]),
        )

    harness.check_compiled(fn, harness.ints(0, 6, 5, 3), X, batched=[0, 1])


@pytest.mark.slow
def test_counts_of_sparse_and_ragged_tensors():
    def fn(n, w):
        indices = np.int64([SORTED, np.arange(5)]).T
        shared = {"values": n, "size": 4, "weights": w}
        return (
            raw.SparseBincount(indices=indices, dense_shape=[4, 5], **shared),
            raw.RaggedBincount(splits=[0, 2, 2, 5], **shared),
        )

    harness.check_compiled(fn, ROWS, X[:, 0])


@pytest.mark.slow
def test_bins():
    def fn(x, y):
        many = np.linspace(-1, 1, 101, dtype=np.float32)
        return (
            tf.histogram_fixed_width(x, [-1.0, 1.0], 10),
            tf.histogram_fixed_width(tf.cast(x * 50, tf.int32), [0, 49], 7),
            [raw.Bucketize(input=y, boundaries=b) for b in ([1, 3], many.tolist())],
            [
                tf.searchsorted(edges, y, side)
                for edges in (many, many[::50])
                for side in ("left", "right")
            ],
        )

    x = np.linspace(-1.5, 1.5, 151, dtype=np.float32)
    harness.check_compiled(
        fn, x, np.float32([np.nan, 0, -0.0, 1, 3, -5, 0.31]), batched=[0]
    )


ERRORS = {
    "segment id": (lambda n: tf.math.unsorted_segment_sum(X, n, 4), ROWS),
    "unsorted ids": (lambda n: tf.sparse.segment_sum(X, ROWS, n, num_segments=5), ROWS),
    "negative count": (lambda n: tf.math.bincount(n, None, 3, 3), -ROWS),
    "NaN in a histogram": (lambda x: tf.histogram_fixed_width(x, [0.0, 1.0]), HOLES),
    "empty argmax": (lambda x: tf.argmax(x, 0), X[:0]),
}


@harness.parametrize("name", ERRORS, quick=["negative count"])
def test_errors(name):
    harness.check_raises(*ERRORS[name])
