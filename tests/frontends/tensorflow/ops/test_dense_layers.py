"""Matrix products, activations and losses."""

import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness
from tests.frontends.tensorflow.harness import floats, ints

tf = harness.tf
raw = tf.raw_ops
ACTIVATIONS = [
    tf.nn.relu,
    tf.nn.relu6,
    tf.nn.leaky_relu,
    lambda x: tf.nn.leaky_relu(x, 1.5),
    tf.nn.elu,
    tf.nn.selu,
    tf.nn.softplus,
    tf.nn.softsign,
    tf.nn.softmax,
    tf.nn.log_softmax,
    tf.nn.l2_loss,
]


@harness.parametrize(
    ("dtype", "rows"), [(np.float32, 3), (np.float32, 0), (np.int32, 3), ("c8", 3)]
)
def test_products(dtype, rows):
    def fn(a, b, c):
        return (
            tf.matmul(a, b),
            tf.matmul(a, a, transpose_a=True),
            tf.matmul(a, a, transpose_b=True),
            tf.matmul(c, b),
            tf.matmul(c, c, adjoint_a=True),
            raw.BatchMatMul(x=c, y=c, adj_y=True),
            raw.BatchMatMulV3(x=c, y=b[None], Tout=c.dtype),
            tf.einsum("b...d,de->e...b", c, b),
            tf.einsum("bid,bjd->ij", c, c),
        )

    unit = 1 + 2j if dtype == "c8" else 1
    shapes = (rows, 4), (4, 5), (rows, 2, 4)
    args = [(ints(-5, 5, *shape) * unit).astype(dtype) for shape in shapes]
    harness.check_unoptimised(fn, *args, batched=[0, 2])


@pytest.mark.slow
def test_einsum_with_repeated_labels():
    equations = ["bii->b", "...ii->...i", "bij->jb"]
    fns = [lambda x, e=e: tf.einsum(e, x) for e in equations]
    harness.check_unoptimised(gradients.of_each(fns), floats(2, 3, 3), batched=[0])


@harness.parametrize(
    ("dtype", "rows", "tolerance"),
    [("f4", 3, 1e-5), ("f8", 0, 0), ("f2", 3, 2e-2)],
)
def test_activations(dtype, rows, tolerance):
    x = floats(rows, 5, dtype=dtype) * 3
    x[:1] = [0, 6, 7, -20, 1]
    fn = gradients.of_each(ACTIVATIONS)
    harness.check_unoptimised(fn, x, batched=[0], rtol=tolerance, atol=tolerance)


@pytest.mark.slow
def test_activations_of_special_values():
    x = np.float64([[np.nan, 1], [np.inf, 1], [-np.inf, 1], [800, -800]])
    harness.check(lambda x: [f(x) for f in ACTIVATIONS], x)
    harness.check(lambda x: (tf.nn.relu(x), tf.nn.relu6(x)), ints(-9, 9, 8))


def test_a_closed_relu_passes_on_a_gradient_that_is_not_finite():
    def fn(g, x):
        return [f(gradients=g, features=x) for f in (raw.ReluGrad, raw.Relu6Grad)]

    harness.check(fn, np.float64([np.inf, np.nan, 1]), np.float64([-1, 0, np.nan]))


@harness.parametrize("rows", [2, 0])
def test_biases(rows):
    fns = [
        tf.nn.bias_add,
        lambda x, b: tf.nn.bias_add(x, b, "NCHW"),
        lambda x, b: raw.BiasAddV1(value=x, bias=b),
    ]
    harness.check_unoptimised(
        gradients.of_each(fns), floats(rows, 3, 2, 3), floats(3), batched=[0]
    )


@harness.parametrize("rows", [4, 0])
def test_cross_entropies(rows):
    def fn(x, soft, hard):
        return (
            raw.SoftmaxCrossEntropyWithLogits(features=x, labels=soft),
            raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=hard),
        )

    x = floats(rows, 5) * 30
    x[:1, 0] = -np.inf
    harness.check_unoptimised(
        fn, x, floats(rows, 5), ints(1, 5, rows), batched=[0, 1, 2]
    )


@harness.parametrize("label", [-1, 3])
def test_a_label_out_of_range_raises(label):
    fn = tf.nn.sparse_softmax_cross_entropy_with_logits
    harness.check_raises(fn, np.int64([0, label]), floats(2, 3), match="valid range")
