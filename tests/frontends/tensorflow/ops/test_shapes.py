import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness

tf = harness.tf
X = harness.floats(3, 4)


BATCHED = {
    "shape": lambda x: (tf.shape(x), tf.size(x, tf.int64), tf.shape_n([x, x])),
    "reshape": lambda x: (tf.reshape(x, [-1, 2, 2]), tf.reshape(x, [-1])),
    "axes": lambda x: (tf.squeeze(tf.expand_dims(x, -1), [-1]), tf.transpose(x)),
    "fill": lambda x: (tf.fill(tf.shape(x), 2.0), tf.zeros_like(x), tf.ones_like(x)),
    "tile": lambda x: (tf.tile(x, [1, 2]), tf.tile(x[:, :1], [1, tf.shape(x)[0]])),
    "range": lambda x: (tf.range(tf.shape(x)[0]), tf.range(1.0, 0.0, -0.3)),
    "slices": lambda x: (x[:, 1], x[1:], x[..., None, ::-2], x[-1], x[:2, 3:1], x[::2]),
    "slice": lambda x: tf.slice(x, [0, 1], [-1, 2]),
    "join": lambda x: (
        tf.concat([x, x], 0),
        tf.stack([x, x], 1),
        tf.unstack(x, axis=1),
    ),
    "split": lambda x: (tf.split(x, 2, 1), tf.split(x, [1, -1], 1)),
    "arithmetic": lambda x: tf.zeros(tf.maximum(tf.shape(x) * 2 // 2, 1)),
    "reduced_sizes": lambda x: [
        tf.ones(reduce(tf.stack([tf.shape(x), [2, 1]]), axis, keepdims=True)[0])
        for reduce in (tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.reduce_sum)
        for axis in (0, None)
    ],
    "stitched_sizes": lambda x: tf.ones(
        tf.dynamic_stitch([[0, 1, 2], 1], [tf.shape(x[..., None]), 2])
    ),
    "size_test": lambda x: tf.cond(tf.equal(tf.shape(x)[0], 3), lambda: x, lambda: -x),
    "mean_gradient": gradients.of_squares(lambda x: tf.reduce_mean(x, 0) * x),
    "slice_gradient": gradients.of_squares(
        lambda x: tf.concat([x[:, ::-2], x[:, 1:]], 1)
    ),
}


@harness.parametrize("name", BATCHED, quick=["reshape", "slices", "arithmetic"])
def test_with_an_unknown_batch_size(name):
    harness.check(BATCHED[name], X, batched=[0])


@pytest.mark.slow
def test_broadcast_gradient_with_a_batch_of_one():
    harness.check(
        gradients.of_squares(lambda x: x - tf.reduce_max(x, 0)), X[:1], batched=[0]
    )


@pytest.mark.slow
def test_slices_at_an_index_that_is_data():
    def fn(x, i):
        pick = gradients.of_squares(lambda x: x[i, 1:3])
        return x[i], x[::2, i], tf.slice(x, [1, -i], [2, 2]), pick(x)

    harness.check(fn, X, np.int32(-2))
    harness.check_raises(lambda x, i: x[i], X, np.int32(3), match="out of bounds")


def test_a_shape_made_of_any_constants_is_known():
    side = lambda: tf.cast(tf.math.ceil(tf.sqrt(tf.constant(3.0))), tf.int32)  # noqa: E731
    harness.check(lambda x: tf.reshape(x, [side(), -1]), X)


def test_strings_move_while_tracing():
    def fn(words):
        return tf.concat([words[::-1], tf.fill([1], "c")], 0)[None], words[0]

    harness.check(fn, ["a", "b"])


def test_a_shape_that_depends_on_data_runs_stepwise():
    harness.check(tf.reshape, X, np.int32([2, 6]), compiles=False)
