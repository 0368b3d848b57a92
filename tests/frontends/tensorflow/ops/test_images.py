"""Resizing, warping, colours and patches."""

import functools

import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness
from tests.frontends.tensorflow.harness import floats, ints

tf = harness.tf
raw = tf.raw_ops
check = functools.partial(harness.check_unoptimised, batched=[0], atol=2e-5)


@harness.parametrize(
    ("size", "grid"),
    [
        ([10, 3], {"half_pixel_centers": True}),
        ([1, 13], {"align_corners": True}),
        ([7, 4], {}),
    ],
)
def test_resizing(size, grid):
    ops = raw.ResizeBilinear, raw.ResizeBicubic, raw.ResizeNearestNeighbor
    fns = [lambda x, op=op: op(images=x, size=size, **grid) for op in ops]

    def fn(x):
        area = raw.ResizeArea(
            images=x, size=size, align_corners="align_corners" in grid
        )
        return gradients.of_each(fns)(x), area

    check(fn, floats(2, 5, 7, 2))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1])
def test_resizing_bytes(rows):
    def fn(x):
        return [tf.image.resize(x, [3, 8], m) for m in ("bilinear", "nearest", "area")]

    check(fn, ints(0, 256, rows, 5, 7, 1, dtype=np.uint8))


@pytest.mark.slow
def test_resizing_through_a_filter():
    def resize(kernel, antialias=True):
        motion = {"size": [3, 11], "scale": [0.5, 1.7], "translation": [0.25, 2]}
        return lambda x: raw.ScaleAndTranslate(
            images=x, kernel_type=kernel, antialias=antialias, **motion
        )

    def fn(x):
        kernels = "lanczos1 lanczos5 gaussian box triangle keyscubic mitchellcubic"
        return (
            [resize(kernel)(x) for kernel in kernels.split()],
            gradients.of_each([resize("lanczos3", False)])(x),
            tf.image.resize(x, [4, 2], antialias=True),
        )

    check(fn, floats(2, 6, 7, 1))


@harness.parametrize("interpolation", ["NEAREST", "BILINEAR"])
def test_projections(interpolation):
    def fn(x, maps):
        given = {"images": x, "output_shape": [6, 7], "interpolation": interpolation}
        return raw.ImageProjectiveTransformV2(transforms=maps[:1], **given), [
            raw.ImageProjectiveTransformV3(
                transforms=maps, fill_value=2.0, fill_mode=mode, **given
            )
            for mode in ("CONSTANT", "REFLECT", "WRAP", "NEAREST")
        ]

    maps = floats(3, 8) * np.float32([2, 2, 4, 2, 2, 4, 0.02, 0.02])
    maps[2] = [1, 0, -2.5, 0, 1, 0.5, -0.5, 0]
    check(fn, floats(3, 4, 5, 2), maps, batched=[0, 1])


@pytest.mark.slow
def test_crops():
    def crop(size, method):
        def fn(x, boxes):
            given = {"boxes": boxes, "box_ind": [1, 0, 1, 1], "method": method}
            y = raw.CropAndResize(
                image=x, crop_size=size, extrapolation_value=3, **given
            )
            return y, raw.CropAndResizeGradImage(
                grads=y, image_size=tf.shape(x), T=x.dtype, **given
            )

        return fn

    fns = crop([12, 14], "bilinear"), crop([1, 4], "nearest")
    boxes = [[0, 0, 1, 1], [0.1, 0.3, 1, 1], [0.9, 0.8, 0.2, 0], [-0.2, 0, 0.5, 1.4]]
    x, boxes = floats(2, 8, 4, 1), np.float32(boxes)
    check(lambda *args: [f(*args) for f in fns], x, boxes, atol=1e-4, optimise=True)
    harness.check_raises(fns[1], x[:1], boxes, match="no image")


def test_colours():
    def fn(x):
        return (
            tf.image.rgb_to_hsv(x),
            tf.image.hsv_to_rgb(x),
            [tf.image.adjust_hue(x, turn) for turn in (-0.7, 0.2)],
            [tf.image.adjust_saturation(x, factor) for factor in (0.5, 3)],
            tf.image.adjust_contrast(x, 1.5),
        )

    check(fn, np.float32(ints(0, 5, 2, 6, 6, 3) / 4))


@harness.parametrize("rows", [2, 0])
def test_patches(rows):
    def fn(x):
        window, ones = [1, 2, 3, 1], [1] * 4
        return (
            tf.image.extract_patches(x, window, [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
            tf.image.extract_patches(x, window, window, ones, "VALID"),
            tf.extract_volume_patches(x[:, None], [1, *window], [1, *ones], "SAME"),
        )

    check(fn, floats(rows, 5, 6, 2))


@pytest.mark.slow
def test_dilation_with_ties():
    def fn(x, w):
        return tf.nn.dilation2d(x, w, [1, 2, 1, 1], "SAME", "NHWC", [1, 1, 2, 1])

    x, w = ints(-3, 0, 2, 5, 4, 2), ints(0, 2, 2, 2, 2)
    check(gradients.of_each([fn]), np.float32(x), np.float32(w))
