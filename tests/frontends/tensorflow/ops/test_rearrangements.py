"""Borders, diagonals, reversals and blocks."""

import numpy as np
import pytest

from tests.frontends.tensorflow import gradients, harness
from tests.frontends.tensorflow.harness import floats, ints

tf = harness.tf
raw = tf.raw_ops
WIDTHS = [[0, 0], [1, 2], [3, 0], [0, 0]]
MOVES = [
    lambda x: tf.pad(x, WIDTHS),
    lambda x: tf.pad(x, WIDTHS, "REFLECT"),
    lambda x: tf.pad(x, WIDTHS, "SYMMETRIC"),
    lambda x: tf.reverse(x, [0, -2]),
    lambda x: tf.roll(x, [1, -9, 2], [0, 2, 2]),
    lambda x: tf.nn.space_to_depth(x, 2),
    lambda x: tf.nn.depth_to_space(x, 2),
]


@harness.parametrize("rows", [3, 0])
def test_moves(rows):
    fns = [
        *(MOVES if rows else MOVES[3:]),  # TensorFlow cannot mirror nothing.
        lambda x: tf.pad(x, [[1, tf.shape(x)[0]], *WIDTHS[1:]], constant_values=2),
        lambda x: tf.space_to_batch(x, [2, 3], [[1, 1], [0, 3]]),
        lambda x: raw.SpaceToBatch(input=x, paddings=[[2, 0], [1, 1]], block_size=2),
    ]
    harness.check_unoptimised(
        gradients.of_each(fns), floats(rows, 4, 6, 8), batched=[0]
    )


@pytest.mark.slow
def test_strings():
    def fn(x):
        return (
            [f(x) for f in MOVES],
            tf.pad(x, WIDTHS, constant_values="?"),
            raw.Reverse(tensor=x, dims=[False, True, False, True]),
            tf.reverse_sequence(x, [3], 1),
        )

    harness.check(fn, np.arange(64).astype(bytes).reshape(1, 4, 4, 4))


@pytest.mark.slow
def test_reversed_sequences():
    def fn(x, n):
        return tf.reverse_sequence(x, n, 2), tf.reverse_sequence(
            tf.transpose(x), n, 0, 2
        )

    harness.check_unoptimised(
        fn, floats(4, 2, 3), np.int64([0, 3, 2, 1]), batched=[0, 1]
    )
    harness.check_raises(fn, floats(1, 2, 3), np.int64([4]), match="length")


@harness.parametrize(
    ("shape", "k", "align"),
    [
        ((2, 3, 4), 0, "RIGHT_LEFT"),
        ((0, 4, 3), -2, "LEFT_LEFT"),
        ((2, 3, 4), (-2, 2), "RIGHT_LEFT"),
        ((2, 4, 3), (-3, 1), "LEFT_RIGHT"),
        ((1, 3, 5), (1, 3), "RIGHT_RIGHT"),
    ],
)
def test_bands(shape, k, align):
    def fn(x):
        band = {"k": k, "align": align}
        sizes = {"num_rows": shape[1], "num_cols": shape[2], "padding_value": 7}
        packed = tf.linalg.diag_part(x, padding_value=9, **band)
        return (
            packed,
            tf.linalg.diag(packed, **band),
            tf.linalg.diag(packed, **sizes, **band),
            tf.linalg.set_diag(x, -packed, **band),
            raw.MatrixDiagPartV2(input=x, k=k, padding_value=9),
            raw.MatrixDiagV2(diagonal=packed, k=k, **sizes),
            raw.MatrixSetDiagV2(input=x, diagonal=packed, k=k),
        )

    # TensorFlow infers a wrong shape for several diagonals of an unknown batch.
    harness.check_unoptimised(
        fn, ints(1, 99, *shape), batched=[0] if np.isscalar(k) else []
    )


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 3])
def test_diagonals(rows):
    def fn(x):
        square = tf.matmul(x, x, transpose_b=True)
        return (
            tf.eye(tf.shape(x)[0]),
            raw.MatrixDiag(diagonal=x),
            raw.MatrixDiagPart(input=x),
            raw.MatrixSetDiag(input=square, diagonal=x[:, 0]),
            raw.Diag(diagonal=x),
            raw.DiagPart(input=square),
            [tf.linalg.band_part(x, *band) for band in [(-1, 0), (0, 1), (0, -1)]],
        )

    harness.check_unoptimised(fn, floats(rows, 4), batched=[0])
