"""What a GPU or a TPU needs of a traced graph: a precision, and no needless 64 bits."""

import jax
import numpy as np
import pytest

from tests.frontends.tensorflow import harness
from tests.frontends.tensorflow.harness import tf
from tff_xla._src.base import jaxprs


def equations(fn, *args):
    local_comp = harness.load(harness.to_proto(fn, args))
    with jax.enable_x64(True):
        return list(jaxprs.walk(jax.make_jaxpr(local_comp.function)(args).jaxpr))


def products(x, kernel):
    with tf.GradientTape() as tape:
        tape.watch([x, kernel])
        y = tf.nn.conv2d(x, kernel, 1, "SAME")
        y = tf.einsum("bhwc,bhwd->bcd", y, x) @ kernel[0, 0]
        y = tf.matmul(y[0], y[1], transpose_a=True)
    return tape.gradient(y, [x, kernel]), tf.linalg.lstsq(y, y)


@pytest.mark.parametrize(
    ("setting", "expected"), [(None, "HIGHEST"), ("bfloat16", "DEFAULT")]
)
def test_products_are_in_float32_unless_the_user_says_otherwise(setting, expected):
    with jax.default_matmul_precision(setting):
        found = equations(
            products, harness.floats(2, 3, 3, 2), harness.floats(2, 2, 2, 2)
        )
    precisions = [eqn.params["precision"] for eqn in found if "precision" in eqn.params]
    assert len(precisions) >= 12
    assert set(precisions) == {(jax.lax.Precision[expected],) * 2}


def test_random_numbers_and_indices_have_32_bits():
    def fn(x, i):
        rows = tf.data.Dataset.from_tensor_slices(x).shuffle(4).repeat(2).skip(1)
        return (
            tf.nn.dropout(x, 0.5) + tf.random.normal(x.shape, seed=1),
            tf.random.truncated_normal([3]) + tf.random.shuffle(x)[i],
            tf.roll(x, i, 0) + tf.linalg.diag_part(x),
            rows.filter(lambda row: row[0] > 0).reduce(x[0], tf.add),
        )

    found = equations(fn, harness.floats(4, 3), np.int32(1))
    made = [var.aval for eqn in found for var in eqn.outvars]
    assert not [x for x in made if x.dtype.itemsize == 8 and not x.weak_type]


def test_random_float64_needs_no_bit_cast():
    found = equations(lambda: tf.random.normal([3], dtype=tf.float64))
    assert "bitcast_convert_type" not in {eqn.primitive.name for eqn in found}
