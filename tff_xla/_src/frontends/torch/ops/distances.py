"""Distances and losses whose decompositions would have other gradients."""

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.torch.ops import derivatives, reductions
from tff_xla._src.frontends.torch.ops.operands import widened
from tff_xla._src.frontends.torch.ops.registry import rule
from tff_xla._src.passes import effects


def _reduce(losses: jax.Array, reduction: int) -> jax.Array:
    return (jnp.asarray, jnp.mean, jnp.sum)[reduction](losses)


def _log_likelihood(x: jax.Array, y: jax.Array) -> jax.Array:
    return y * jnp.maximum(jnp.log(x), -100) + (1 - y) * jnp.maximum(
        jnp.log1p(-x), -100
    )


_cross_entropy = derivatives.define(
    lambda x, y: -_log_likelihood(x, y),
    lambda t, _, x, y: t * ((x - y) / jnp.maximum(x * (1 - x), 1e-12)),
    lambda t, _, x, y: t * (jnp.log1p(-x) - jnp.log(x)),
)


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    x: jax.Array, y: jax.Array, weight: jax.Array | None, reduction: int
) -> jax.Array:
    effects.check(
        (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1),
        "PyTorch's `binary_cross_entropy` needs inputs and targets between 0 and 1.",
    )
    losses = _cross_entropy(widened(x), widened(y))
    return _reduce(losses if weight is None else losses * weight, reduction)


@rule("smooth_l1_loss")
def _smooth_l1(x: jax.Array, y: jax.Array, reduction: int, beta: float) -> jax.Array:
    gap = derivatives.absolute(widened(x) - widened(y))
    if beta:
        gap = jnp.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)
    return _reduce(gap, reduction)


@rule("soft_margin_loss")
def _soft_margin(x: jax.Array, y: jax.Array, reduction: int) -> jax.Array:
    return _reduce(jax.nn.softplus(-widened(x) * y), reduction)


@rule("dist")
def _dist(x: jax.Array, y: jax.Array, p: float) -> jax.Array:
    return reductions.norm(widened(x - y).ravel(), (0,), p)[0]


def _distances(gaps: jax.Array, p: float) -> jax.Array:
    """Each of the largest gaps gets the whole gradient here, unlike in a norm."""
    if p != np.inf:
        return reductions.norm(gaps, (-1,), p)[..., 0]
    return derivatives.define(
        lambda z: jnp.abs(z).max(-1, initial=0),
        lambda t, y, z: (t * jnp.sign(z) * (jnp.abs(z) == y[..., None])).sum(-1),
    )(derivatives.compared(gaps))


@rule("cdist")
def _cdist(x: jax.Array, y: jax.Array, p: float, compute_mode: int | None) -> jax.Array:
    if p == 2 and compute_mode == 1:  # The user asks for a product of matrices.
        squares = (x * x).sum(-1)[..., None] + (y * y).sum(-1)[..., None, :]
        return derivatives.root(jax.nn.relu(squares - 2 * x @ y.mT))
    return _distances(x[..., None, :] - y[..., None, :, :], p)


@rule("_pdist_forward")
def _pdist(x: jax.Array, p: float) -> jax.Array:
    first, second = np.triu_indices(int(x.shape[0]), 1)
    return _distances(x[first] - x[second], p)
