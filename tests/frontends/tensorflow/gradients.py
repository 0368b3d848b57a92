"""Adds TensorFlow's gradient ops to the functions that a test compares."""

from tests.frontends.tensorflow import harness

tf = harness.tf


def of_squares(fn):
    """Returns the function for the gradient of the sum of the squares of `fn(x)`."""

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(fn(x) ** 2)
        return tape.gradient(y, x)

    return gradient


def of_each(fns):
    """Returns one function for the values of all `fns`, and their gradients."""

    def run(*args):
        results = []
        for fn in fns:
            y = fn(*args)
            # Weights that differ tell apart the elements of `y`, even equal ones.
            places = tf.reshape(tf.range(tf.size(y)), tf.shape(y))
            weights = tf.cast(places % 7 - 2, y.dtype) / 4
            found = tf.gradients(y, list(args), weights)
            results += [y, *(tf.convert_to_tensor(g) for g in found if g is not None)]
        return results

    return run
