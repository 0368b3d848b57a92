import functools

import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness
from tests.frontends.tensorflow.harness import floats

tf = harness.tf
raw = tf.raw_ops
BORDERS = [[0, 0], [2, 1], [0, 3], [0, 0]]
check = functools.partial(harness.check_unoptimised, batched=[0], atol=1e-4)


def conv(strides, padding, dilations=1):
    return lambda x, w: tf.nn.conv2d(x, w, strides, padding, dilations=dilations)


def depthwise(stride, padding, dilations=None):
    strides = [1, stride, stride, 1]
    return lambda x, w: tf.nn.depthwise_conv2d(x, w, strides, padding, None, dilations)


@harness.parametrize(("rows", "dtype"), [(2, "f4"), (0, "f8")])
def test_two_dimensions(rows, dtype):
    fns = [
        conv(1, "SAME"),
        conv([2, 3], "SAME"),
        conv(2, "VALID"),
        conv([1, 2], BORDERS),
    ]
    if rows:  # Else TensorFlow leaves the kernel's gradient uninitialised.
        fns += [depthwise(2, "SAME"), depthwise(1, BORDERS)]
    x, w = floats(rows, 6, 7, 3, dtype=dtype), floats(3, 2, 3, 2, dtype=dtype)
    check(gradients.of_each(fns), x, w)


@pytest.mark.slow
def test_other_dimensions():
    fns = [
        lambda x, w: tf.nn.conv3d(x, w, [1, 2, 1, 2, 1], "SAME"),
        lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID"),
        lambda x, w: tf.nn.conv1d(x[:, 0, 0], w[0, 0], 2, "SAME"),
    ]
    check(gradients.of_each(fns), floats(2, 4, 3, 5, 2), floats(3, 2, 2, 2, 3))


@pytest.mark.slow
def test_any_number_of_batch_axes():
    def fn(x, w):
        strides = [1, 2, 1, 1]
        return raw.Conv(
            input=x, filter=w, strides=strides, padding="SAME", batch_dims=2
        )

    check(fn, floats(2, 3, 4, 5, 2), floats(2, 2, 2, 3))


@pytest.mark.slow
def test_transposed():
    def up(x, w):
        shape = [tf.shape(x)[0], 6, 7, 2]
        return tf.nn.conv2d_transpose(x, w, shape, 2, "SAME")

    def spatial_sizes(x, w):
        return tf.compat.v1.nn.conv2d_backprop_input([6, 7], w, x, [1, 2, 2, 1], "SAME")

    def fn(x, w):
        return gradients.of_each([up])(x, w), spatial_sizes(x, w)

    check(fn, floats(2, 3, 4, 3), floats(3, 3, 2, 3))


@pytest.mark.slow
def test_dilated():
    args = floats(2, 6, 7, 3), floats(3, 2, 3, 2)
    by_blocks = [lambda x, w: tf.nn.atrous_conv2d(x, w, 2, "SAME")]
    check(gradients.of_each([*by_blocks, depthwise(1, "SAME", [2, 3])]), *args)
    native = [conv(1, "SAME", 2)]
    check(gradients.of_each(native), *args, reference=gradients.of_each(by_blocks))


@pytest.mark.slow
def test_grouped():
    def by_parts(x, w):
        parts = map(conv(2, "SAME"), tf.split(x, 2, 3), tf.split(w, 2, 3))
        return tf.concat(list(parts), 3)

    args = floats(2, 5, 4, 4), floats(3, 2, 2, 6)
    check(
        gradients.of_each([conv(2, "SAME")]),
        *args,
        reference=gradients.of_each([by_parts]),
    )


@pytest.mark.slow
def test_channels_first():
    def first(x, w):
        x, borders = tf.transpose(x, [0, 3, 1, 2]), np.take(BORDERS, [0, 3, 1, 2], 0)
        y = tf.nn.conv2d(x, w, [1, 2], borders.tolist(), "NCHW")
        y = tf.nn.max_pool2d(y, [2, 3], [2, 1], "SAME", "NCHW")
        y = tf.nn.avg_pool2d(y, [2, 3], 1, "SAME", "NCHW")
        y = tf.nn.depthwise_conv2d(y, w, [1, 1, 2, 2], "SAME", "NCHW")
        return tf.transpose(y, [0, 2, 3, 1])

    def last(x, w):
        y = tf.nn.max_pool2d(conv([1, 2], BORDERS)(x, w), [2, 3], [2, 1], "SAME")
        return depthwise(2, "SAME")(tf.nn.avg_pool2d(y, [2, 3], 1, "SAME"), w)

    args = floats(2, 6, 7, 3), floats(3, 2, 3, 3)
    check(gradients.of_each([first]), *args, reference=gradients.of_each([last]))
