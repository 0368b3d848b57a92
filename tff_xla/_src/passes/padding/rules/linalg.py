"""Contractions, and linear algebra on batches of matrices."""

import math

from tff_xla._src.base.types import Arrays
from tff_xla._src.passes.padding import buckets, symbols
from tff_xla._src.passes.padding.registry import Op, rule


@rule("dot_general")
def _dot(op: Op) -> Arrays:
    # Both sides, because zero times NaN is NaN.
    (left, right), _ = op.params["dimension_numbers"]
    [result] = op.bind(op.masked(0, 0, left), op.masked(1, 0, right))
    terms = math.prod(op.args[0].shape[axis] for axis in left)
    return [buckets.trimmed(op, result, terms)]


def _batched(op: Op, rank: int) -> Arrays | None:
    """Handles padding before the first operand's last `rank` axes."""
    batch = len(op.shapes[0]) - rank
    if symbols.names_in([aval.shape[batch:] for aval in op.avals + op.out_avals]):
        return None
    # An iterative solver may not converge on NaN.
    return op.bind(*(op.masked(i, 0) for i in range(len(op.args))))


@rule("cholesky", "eig", "eigh", "hessenberg", "householder_product", "lu", "qr")
@rule("schur", "svd", "tridiagonal")
def _matrices(op: Op) -> Arrays | None:
    return _batched(op, 2)


@rule("lu_pivots_to_permutation", "tridiagonal_solve")
def _vectors(op: Op) -> Arrays | None:
    return _batched(op, 1)


@rule("fft")
def _fft(op: Op) -> Arrays | None:
    return _batched(op, len(op.params["fft_lengths"]))


@rule("triangular_solve")
def _triangular_solve(op: Op) -> Arrays | None:
    # Right-hand sides are independent, so their number may vary too.
    return None if symbols.names_in(op.shapes[0][-2:]) else op.bind(*op.args)
