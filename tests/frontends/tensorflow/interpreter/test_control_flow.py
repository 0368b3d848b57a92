import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness

tf = harness.tf
X = harness.floats(3, 4)


def branch(x):
    return tf.cond(x[0, 0] > 0, lambda: tf.tanh(x) * x[:1], lambda: x + 1)


def recurrence(x):
    return tf.scan(lambda h, row: tf.tanh(h * row + 1), tf.transpose(x))


def branch_in_loop(x):
    step = lambda i, y: (i + 1, branch(y - 0.7))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 3, step, (0, x))[1]


def halve_until_small(x):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) > 0.1, lambda y: [y / 2], [x])


def keeps_a_string(x):
    step = lambda y, s: (y * 2, tf.cond(y > 3, lambda: s, lambda: s))  # noqa: E731
    return tf.while_loop(lambda y, _: y < 9, step, (tf.abs(x[0, 0]), "kept"))


def grows_by_known_steps(x):
    shapes = tf.TensorShape([]), tf.TensorShape(None)
    step = lambda i, y: (i + 1, tf.concat([y, y], 1))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, step, (0, x), shapes)


def assert_not_taken(x):
    def fails():
        with tf.control_dependencies([tf.Assert(False, ["never"])]):
            return tf.identity(x)

    return tf.cond(x[0, 0] > 100, fails, lambda: x)


COMPILED = {
    "if": branch,
    "if_gradient": gradients.of_squares(branch),
    "case": lambda x: tf.switch_case(tf.shape(x)[0], [lambda: x, lambda: -x]),
    "while": halve_until_small,
    "count_down": lambda x: tf.while_loop(
        lambda i, _: i >= 2, lambda i, y: (i + -3, y * 2), (8, x)
    ),
    "map_over_batch": lambda x: tf.map_fn(tf.cumsum, x),
    "scan_gradient": gradients.of_squares(recurrence),
    "branch_in_loop_gradient": gradients.of_squares(branch_in_loop),
    "string": keeps_a_string,
    "unrolled": grows_by_known_steps,
    "assert_not_taken": assert_not_taken,
}


@harness.parametrize(
    "name",
    COMPILED,
    quick=["if", "while", "map_over_batch"],
)
def test_compiled(name):
    harness.check(COMPILED[name], X, batched=[0])


def growing_list(x):
    items = tf.TensorArray(x.dtype, 0, dynamic_size=True, infer_shape=False)
    step = lambda i, items: (i + 1, items.write(i, x[0, :i]))  # noqa: E731
    limit = tf.cast(x[0, 0] < 100, tf.int32) * 3
    return tf.while_loop(lambda i, _: i < limit, step, (0, items))[1].concat()


STEPWISE = {
    "growing_list": growing_list,
    "shape": lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: x[1:]),
    "string": lambda x: tf.cond(x[0, 0] > 0, lambda: "a", lambda: "b"),
}


@pytest.mark.parametrize("name", STEPWISE)
def test_stepwise(name):
    harness.check(STEPWISE[name], X, compiles=False)


@pytest.mark.slow
def test_tensor_array():
    def fn(x):
        items = tf.TensorArray(x.dtype, 5).scatter([3, 0, 1], x)
        return items.stack(), items.gather([1, 3]), items.size(), items.concat()

    harness.check(fn, X)


def test_failures_carry_their_message():
    def asserts(x):
        tf.debugging.assert_less(x, -100.0, message="too large")
        return x

    harness.check_raises(asserts, X, match="too large")
    checks = lambda x: tf.debugging.check_numerics(x / 0, "the loss")  # noqa: E731
    harness.check_raises(checks, X, match="the loss : Tensor had Inf")
    reads = lambda x, i: tf.TensorArray(x.dtype, 3).unstack(x).read(i)  # noqa: E731
    harness.check_raises(reads, X, np.int32(3), match="out of the range")


def test_a_function_called_by_its_name_has_named_outputs():
    legacy = pytest.importorskip("tensorflow.python.framework.function")

    def fn(x):
        return legacy.Defun(tf.float32, func_name="f")(lambda x: (x + 1, x * 3, -x))(x)

    harness.check(fn, X)
