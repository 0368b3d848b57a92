import numpy as np
import pytest

from tests.frontends.tensorflow import harness

tf = harness.tf
raw = tf.raw_ops
A, B = harness.floats(2, 4, 4, dtype=np.float64), harness.floats(2, 4, 2, dtype=float)


def solves(a, b):
    positive = a @ tf.linalg.adjoint(a) + tf.eye(4, dtype=a.dtype)
    return (
        tf.linalg.cholesky(positive),
        (tf.linalg.inv(a), tf.linalg.inv(a, adjoint=True)),
        (tf.linalg.solve(a, b), tf.linalg.solve(a, b, adjoint=True)),
        tf.linalg.triangular_solve(a, b),
        tf.linalg.triangular_solve(a[0], b, lower=False, adjoint=True),
        (tf.linalg.det(a), tf.linalg.slogdet(a)),
        raw.MatrixSolveLs(matrix=b, rhs=a, l2_regularizer=0.5),
        raw.MatrixSolveLs(matrix=a[:, :2], rhs=b[:, :2], l2_regularizer=0.0),
        raw.MatrixSolveLs(matrix=b, rhs=a, l2_regularizer=0.0, fast=False),
    )


def decompositions(a, b):
    s, u, v = tf.linalg.svd(b)
    values, vectors = tf.linalg.eigh(a)
    return (
        (tf.linalg.qr(a), tf.linalg.qr(b), tf.linalg.qr(b, full_matrices=True)),
        (s, abs(u), u @ tf.linalg.adjoint(v), tf.linalg.svd(a, compute_uv=False)),
        (values, abs(vectors), tf.linalg.eigvalsh(a)),
    )


@pytest.mark.slow
@pytest.mark.parametrize("fn", [solves, decompositions])
def test_batches_of_matrices(fn):
    harness.check_compiled(fn, A, B, batched=[0, 1])


@pytest.mark.slow
def test_complex_solves():
    def fn(a, b):
        solve = tf.linalg.triangular_solve(a, b, adjoint=True)
        return solve, tf.linalg.solve(a, b, adjoint=True), tf.linalg.adjoint(a)

    harness.check_compiled(fn, A[0] + 1j * A[1], B[0] - 2j)


def test_single_precision():
    def fn(a):
        return tf.linalg.lu(a), tf.linalg.qr(a), tf.linalg.det(a[:2, :2])

    harness.check_compiled(fn, np.float32(A[0]), atol=1e-5)


@pytest.mark.slow
def test_a_singular_matrix_is_an_error():
    harness.check_raises(tf.linalg.inv, np.ones((2, 2)), match="not invertible")


def test_fourier_transforms():
    def fn(x):
        z, signal = tf.complex(x, x * x), tf.signal
        return (
            [op(z) for op in (signal.fft, signal.fft2d, signal.fft3d)],
            [op(z) for op in (signal.ifft, signal.ifft2d, signal.ifft3d)],
            [op(x) for op in (signal.rfft, signal.rfft2d, signal.rfft3d)],
            [op(signal.rfft3d(x)) for op in (signal.irfft, signal.irfft3d)],
            (signal.rfft(x, [3]), signal.irfft(z, [5]), signal.irfft2d(z, [2, 4])),
        )

    harness.check_compiled(fn, harness.floats(2, 2, 3, 4), batched=[0], atol=1e-4)
