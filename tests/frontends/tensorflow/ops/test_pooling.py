"""Pooling and normalisation."""

import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness
from tests.frontends.tensorflow.harness import floats, ints

tf = harness.tf
raw = tf.raw_ops
WINDOW = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "dtype"), [(2, "f4"), (0, "f8")])
def test_two_dimensions_with_ties(rows, dtype):
    fns = [
        lambda x: tf.nn.max_pool2d(x, 2, 2, "VALID"),
        lambda x: tf.nn.max_pool2d(x, [3, 2], [2, 1], "SAME"),
        lambda x: tf.nn.max_pool2d(x, 3, 2, [[0, 0], [1, 2], [0, 1], [0, 0]]),
        lambda x: raw.MaxPoolV2(input=x, **WINDOW),
        lambda x: tf.nn.avg_pool2d(x, 2, 2, "VALID"),
        lambda x: tf.nn.avg_pool2d(x, [3, 4], [2, 1], "SAME"),
    ]
    x = ints(-3, 0, rows, 5, 6, 2).astype(dtype)
    harness.check_unoptimised(gradients.of_each(fns), x, batched=[0])


def test_maxima_of_integers_and_of_channels():
    def fn(x):
        across = [1, 1, 1, 2]
        return (
            tf.nn.max_pool2d(x, 3, 1, "SAME"),
            raw.MaxPool(input=x, ksize=across, strides=across, padding="VALID"),
        )

    harness.check_unoptimised(fn, ints(-9, 0, 2, 3, 3, 4), batched=[0])


@pytest.mark.slow
def test_a_maximum_ignores_nan():
    x = np.float32([1, np.nan, np.nan, np.nan, -np.inf, -np.inf]).reshape(1, 1, 6, 1)
    fns = [lambda x: tf.nn.max_pool2d(x, [1, 2], [1, 2], "VALID")]
    harness.check(gradients.of_each(fns), x)


@pytest.mark.slow
def test_three_dimensions():
    fns = [
        lambda x: tf.nn.max_pool3d(x, [2, 3, 1], [2, 1, 1], "SAME"),
        lambda x: tf.nn.avg_pool3d(x, [2, 3, 2], 2, "SAME"),
    ]
    harness.check_unoptimised(
        gradients.of_each(fns), ints(0, 4, 2, 3, 4, 3, 2).astype("f4"), batched=[0]
    )


@pytest.mark.slow
def test_places_of_maxima():
    def pool(flag):
        return lambda x: raw.MaxPoolWithArgmax(
            input=x, include_batch_in_index=flag, **WINDOW
        )

    def fn(x, g):
        y = raw.MaxPool(input=x, **WINDOW)
        second = raw.MaxPoolGradGrad, raw.MaxPoolGradGradV2
        return (
            [f(orig_input=x, orig_output=y, grad=g, **WINDOW) for f in second],
            [pool(flag)(x) for flag in (False, True)],
            gradients.of_each([lambda x: pool(False)(x)[0]])(x),
        )

    x = ints(-2, 1, 2, 5, 4, 2).astype(np.float32)
    harness.check_unoptimised(fn, x, floats(*x.shape), batched=[0, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((3, 2, 4, 2), "NHWC"),
        ((1, 1, 1, 2), "NHWC"),
        ((0, 2, 4, 2), "NHWC"),
        ((3, 2, 2, 1, 3), "NCDHW"),
    ],
)
def test_batch_norm(shape, layout):
    def fn(x, scale, offset, mean, variance):
        def norm(op, **options):
            statistics = {"mean": mean, "variance": variance, "data_format": layout}
            return lambda x, a, b: op(x=x, scale=a, offset=b, **statistics, **options)

        norms = [
            norm(raw.FusedBatchNormV3),
            norm(raw.FusedBatchNormV3, exponential_avg_factor=0.1, epsilon=0.01),
            norm(raw.FusedBatchNormV3, is_training=False),
        ]
        if len(shape) == 4:
            norms += [norm(raw.FusedBatchNorm), norm(raw.FusedBatchNormV2)]
        ys = gradients.of_each([lambda *args, f=f: f(*args)[0] for f in norms])
        return ys(x, scale, offset), [f(x, scale, offset)[1:3] for f in norms]

    vectors = [floats(2, seed=seed) ** 2 for seed in range(4)]
    harness.check_unoptimised(fn, floats(*shape) + 1, *vectors, batched=[0], atol=1e-4)


def test_local_response_normalisation():
    fns = [tf.nn.lrn, lambda x: tf.nn.lrn(x, 2, 2.0, 0.3, 0.75)]
    harness.check_unoptimised(
        gradients.of_each(fns), floats(2, 2, 3, 8), batched=[0], atol=1e-5
    )
