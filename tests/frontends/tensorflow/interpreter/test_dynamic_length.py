import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
X = harness.floats(5, 3)


def masked_gradient(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_mean(tf.square(x[x[:, 0] > 0]))
    return tf.convert_to_tensor(tape.gradient(loss, x))


def masks_in_a_loop(x):
    def step(total, batch):
        return total + tf.reduce_sum(tf.nn.softmax(batch[batch > 0])[:1])

    return tf.data.Dataset.from_tensor_slices(x).batch(2).reduce(0.0, step)


def one_mask_many_times(x):
    mask = x > 0
    products = x[mask] * tf.square(x)[mask]
    return tf.scatter_nd(tf.where(mask), products, tf.shape(x, tf.int64))


def sums_by_key(x):
    keys, ids = tf.unique(tf.cast(x[:, 0] * 2, tf.int64))
    return keys, tf.math.unsorted_segment_sum(x, ids, tf.size(keys))


PROGRAMS = {
    "indices": lambda x: tf.where(x > 0),
    "nothing_kept": lambda x: tf.reduce_mean(x[x > 9]),
    "all_kept": lambda x: x[x < 9],
    "two_masks": lambda x: tf.reduce_mean(tf.concat([x[x > 0], x[x < -1]], 0)),
    "gradient": masked_gradient,
    "one_mask": one_mask_many_times,
    "loop": masks_in_a_loop,
    "sums_by_key": sums_by_key,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_selections_compile(name):
    harness.check(PROGRAMS[name], X, batched=[0])


@harness.parametrize("x", [[2, 0, np.nan, 2, -0.0, np.nan, 1, 1], []])
def test_unique(x):
    batched = [0] if x else []
    harness.check(lambda x: tf.unique(x, tf.int64), np.float32(x), batched=batched)


@pytest.mark.slow
def test_loops_do_not_mix_up_the_lengths_of_their_steps():
    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            rows = tf.map_fn(lambda row: tf.reduce_sum(tf.square(row[row > 0])), x)
        return tape.gradient(rows, x)

    harness.check(fn, harness.floats(200, 2), compiles=False)


def test_updates_of_rows():
    def fn(x):
        ops = tf.raw_ops.InplaceAdd, tf.raw_ops.InplaceSub, tf.raw_ops.InplaceUpdate
        return [op(x=x + i, i=[3, -1], v=x[:2]) for i, op in enumerate(ops, 1)]

    harness.check(fn, X)
