"""Products of matrices, their decompositions, and linear systems.

Eigenvectors and singular vectors are defined only up to sign, which may differ from
TensorFlow's, as it does between TensorFlow's own CPU and GPU.
"""

import string

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.passes import effects

_ADJOINT = {"adjoint": False}


def _adjoint(x: jax.Array) -> jax.Array:
    return jnp.conj(x.mT)


def _identity(x: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)


def _factor(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the packed LU factors of an invertible matrix, and its row order."""
    factors, _, order = lax.linalg.lu(x)
    pivots = jnp.diagonal(factors, axis1=-2, axis2=-1)
    effects.check(pivots != 0, "Input matrix is not invertible.")
    return factors, order


def _solve(a: jax.Array, b: jax.Array) -> jax.Array:
    factors, order = _factor(a)
    b = jnp.take_along_axis(b, order[..., None], axis=-2)
    solve = lax.linalg.triangular_solve
    b = solve(factors, b, left_side=True, lower=True, unit_diagonal=True)
    return solve(factors, b, left_side=True, lower=False)


@rule("ConjugateTranspose")
def _conjugate_transpose(node: Node, x: jax.Array, axes: jax.Array) -> jax.Array:
    return jnp.conj(x.transpose(tensors.integers(axes, "the permutation")))


@rule("Cholesky")
def _cholesky(node: Node, x: jax.Array) -> jax.Array:
    return lax.linalg.cholesky(x, symmetrize_input=False)


@rule("Lu", outputs=("lu", "p"), defaults={"output_idx_type": np.dtype(np.int32)})
def _lu(node: Node, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    factors, order = _factor(x)
    return factors, order.astype(node["output_idx_type"])


@rule("Qr", outputs=("q", "r"), defaults={"full_matrices": False})
def _qr(node: Node, x: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(lax.linalg.qr(x, full_matrices=node["full_matrices"]))


@rule(
    "Svd",
    outputs=("s", "u", "v"),
    defaults={"compute_uv": True, "full_matrices": False},
)
def _svd(node: Node, x: jax.Array) -> tuple[jax.Array, Array, Array]:
    if not node["compute_uv"]:
        nothing = np.zeros(0, x.dtype)
        return jnp.linalg.svdvals(x).astype(x.dtype), nothing, nothing
    u, s, vh = jnp.linalg.svd(x, full_matrices=node["full_matrices"])
    return s.astype(x.dtype), u, _adjoint(vh)


@rule("SelfAdjointEigV2", outputs=("e", "v"), defaults={"compute_v": True})
def _self_adjoint_eig(node: Node, x: jax.Array) -> tuple[jax.Array, Array]:
    vectors, values = lax.linalg.eigh(x, lower=True, symmetrize_input=False)
    nothing = np.zeros(0, x.dtype)
    return values.astype(x.dtype), vectors if node["compute_v"] else nothing


@rule("MatrixDeterminant")
def _determinant(node: Node, x: jax.Array) -> jax.Array:
    return jnp.linalg.det(x)


@rule("LogMatrixDeterminant", outputs=("sign", "log_abs_determinant"))
def _log_determinant(node: Node, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    sign, logarithm = jnp.linalg.slogdet(x)
    return sign, logarithm.astype(x.dtype)


@rule("MatrixInverse", defaults=_ADJOINT)
def _inverse(node: Node, x: jax.Array) -> jax.Array:
    return _solve(_adjoint(x) if node["adjoint"] else x, _identity(x))


@rule("MatrixSolve", defaults=_ADJOINT)
def _matrix_solve(node: Node, a: jax.Array, b: jax.Array) -> jax.Array:
    return _solve(_adjoint(a) if node["adjoint"] else a, b)


@rule("MatrixTriangularSolve", defaults={"lower": True, **_ADJOINT})
def _triangular_solve(node: Node, a: jax.Array, b: jax.Array) -> jax.Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    flip = node["adjoint"]
    return lax.linalg.triangular_solve(
        a, b, left_side=True, lower=node["lower"], transpose_a=flip, conjugate_a=flip
    )


@rule("MatrixSolveLs", defaults={"fast": True})
def _least_squares(node: Node, a: jax.Array, b: jax.Array, l2: jax.Array) -> jax.Array:
    if not node["fast"]:
        cutoff = jnp.finfo(a.dtype).eps * min(a.shape[-2:])
        return jnp.linalg.pinv(a, rtol=cutoff) @ b

    def regularized(gram: jax.Array) -> jax.Array:
        return gram + l2.astype(a.dtype) * _identity(gram)

    if a.shape[-2] >= a.shape[-1]:
        return _solve(regularized(_adjoint(a) @ a), _adjoint(a) @ b)
    return _adjoint(a) @ _solve(regularized(a @ _adjoint(a)), b)


@rule("MatMul", defaults={"transpose_a": False, "transpose_b": False})
def _matmul(node: Node, a: jax.Array, b: jax.Array) -> jax.Array:
    contracted = [0 if node["transpose_a"] else 1], [1 if node["transpose_b"] else 0]
    return lax.dot_general(a, b, (contracted, ((), ())))


@rule(
    "BatchMatMul",
    "BatchMatMulV2",
    "BatchMatMulV3",
    defaults={"adj_x": False, "adj_y": False},
)
def _batch_matmul(node: Node, x: jax.Array, y: jax.Array) -> jax.Array:
    if "Tout" in node:
        x, y = x.astype(node["Tout"]), y.astype(node["Tout"])
    x = _adjoint(x) if node["adj_x"] else x
    return jnp.matmul(x, _adjoint(y) if node["adj_y"] else y)


@rule("Einsum")
def _einsum(node: Node, *operands: jax.Array) -> jax.Array:
    inputs, output = node["equation"].replace(" ", "").split("->")
    labels = list(output.replace("...", "."))
    distinct = "".join(dict.fromkeys(labels))
    result = jnp.einsum(f"{inputs}->{distinct.replace('.', '...')}", *operands)
    if len(distinct) == len(labels):
        return result
    spare = [c for c in string.punctuation if c != "."]
    batch = "".join(spare[: result.ndim - len(distinct) + 1])
    return _on_diagonals(result, output.replace("...", batch))


def _on_diagonals(x: jax.Array, labels: str) -> jax.Array:
    """Spreads `x` over an output with repeated labels, as a trace's gradient has."""
    sizes = dict(zip(dict.fromkeys(labels), x.shape, strict=True))
    shape = [sizes[label] for label in labels]
    x = lax.broadcast_in_dim(x, shape, [labels.index(label) for label in sizes])
    for axis, label in enumerate(labels):
        if (first := labels.index(label)) != axis:
            i, j = (lax.broadcasted_iota(jnp.int32, shape, a) for a in (first, axis))
            x = jnp.where(i == j, x, 0)
    return x
