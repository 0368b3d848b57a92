"""A loop whose number of steps is a size that varies."""

import pytest

from tests.frontends.tensorflow import harness
from tests.frontends.tensorflow.harness import floats, tf


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_recurrence_and_its_gradient(reverse):
    def gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            states = tf.scan(
                lambda h, row: tf.tanh(h @ w + row), x, x[0] * 0, reverse=reverse
            )
            loss = tf.reduce_mean(states**2)
        return states, tape.gradient(loss, [x, w])

    harness.check(gradients, floats(5, 2, 3), floats(3, 3), batched=[0], atol=1e-5)
