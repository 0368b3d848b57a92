"""Lists that grow, and ranges, whose lengths the data decide within a bound."""

import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
X = np.float32([[1, 2], [-3, 4], [5, -6], [7, 8], [-9, 0]])


def empty():
    return tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[2])


def append(items, row):
    return items.write(items.size(), row)


def append_if_positive(items, row):
    return tf.cond(row[0] > 0, lambda: append(items, row), lambda: items)


def over_rows(x, step, state, count=3):
    body = lambda i, state: (i + 1, step(state, x[i]))  # noqa: E731
    return tf.while_loop(lambda i, _: i < count, body, (0, state))[1]


def positives(x):
    return tf.reduce_sum(tf.cast(x[:, 0] > 0, tf.int32))


def rows_of(x):
    return tf.data.Dataset.from_tensor_slices(x)


def in_some_steps(x):
    items = over_rows(x, append_if_positive, append(empty(), x[4]))
    return append_if_positive(items, x[3]).stack(), items.size()


def with_a_counter(x):
    def step(state, row):
        n, items = state
        return tf.cond(row[0] > 0, lambda: (n + 2, items.write(n, row)), lambda: state)

    state = over_rows(x, step, (tf.constant(0), empty()))
    return over_rows(x, step, state, 4)[1].stack()  # The gaps are zeros.


def with_autograph(wrap):
    def fn(x):
        items = empty()
        for row in wrap(rows_of(x)):
            if row[1] > 0:
                items = items.write(items.size(), row)
        return items.stack()

    return tf.autograph.to_graph(fn, recursive=False)


def in_epochs(x):
    return over_rows(
        x, lambda items, _: rows_of(x).reduce(items, append), empty(), 2
    ).stack()


PROGRAMS = {
    "in_some_steps": in_some_steps,
    "range": lambda x: tf.gather(x, tf.range(positives(x))),
    "with_a_counter": with_a_counter,
    "never": lambda x: over_rows(-abs(x), append_if_positive, empty()).stack(),
    "concat": lambda x: over_rows(x, append_if_positive, empty()).concat(),
    "bounded_steps": lambda x: over_rows(x, append, empty(), positives(x)).stack(),
    "reduce": lambda x: rows_of(x).reduce(empty(), append_if_positive).stack(),
    "for": with_autograph(lambda rows: rows),
    "for_iterator": with_autograph(iter),
    "in_epochs": in_epochs,
    "clipped": lambda x: tf.range(tf.clip_by_value(tf.cast(x[3, 0], tf.int32), 0, 5)),
    "backwards": lambda x: tf.range(tf.argmax(x[:, 0]) * 2 + 1, -1, -3),
    "none": lambda x: tf.range(positives(x) % 3),
    "drawn": lambda x: tf.range(
        tf.random.stateless_uniform([], [positives(x), 1], 2, 9, tf.int32)
    ),
}


@harness.parametrize("name", PROGRAMS, quick=["in_some_steps", "range"])
def test_it_compiles(name):
    harness.check_unoptimised(PROGRAMS[name], X, batched=[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: tf.range(tf.cast(x[3, 0], tf.int32)),
        # The product may overflow, and so be any number.
        lambda x: tf.range(tf.minimum(tf.cast(x[0, 0], tf.int32), 5) * 2),
        lambda x: over_rows(x, append, empty(), tf.cast(x[0, 0], tf.int32)).stack(),
        lambda x: over_rows(
            x, lambda a, row: a.write(a.size() * 2, row), empty(), positives(x)
        ).stack(),
    ],
)
def test_without_a_bound_it_runs_stepwise(fn):
    harness.check(fn, X, compiles=False)


@pytest.mark.slow
def test_a_range_that_goes_backwards_fails():
    harness.check_raises(lambda x: tf.range(4, positives(x), 1), X)
