"""Cross entropy and the negative log likelihood."""

import jax
import jax.numpy as jnp

from tff_xla._src.base import dtypes
from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import layout_rule
from tff_xla._src.passes import effects

_NONE, _MEAN = 0, 1  # Values of `reduction`. The third is the sum.


def _classes_last(x: Tensor) -> jax.Array:
    array = layouts.stored(x, layouts.channels_last(x.ndim) if x.ndim > 1 else [0])
    return array.astype(dtypes.accumulation_dtype(x.dtype))


@layout_rule("cross_entropy_loss")
def _cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: jax.Array | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> jax.Array:
    logits = _classes_last(x)
    if not jnp.issubdtype(target.dtype, jnp.floating):
        offset = jax.nn.logsumexp(logits, -1)
        options = weight, reduction, ignore_index, smoothing
        return _of_labels(logits, offset, layouts.plain(target), *options)
    shares = (1 - smoothing) * _classes_last(target) + smoothing / logits.shape[-1]
    shares = shares if weight is None else shares * weight
    losses = -(shares * jax.nn.log_softmax(logits)).sum(-1)
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@layout_rule("nll_loss", "nll_loss2d", "nll_loss_nd")
def _nll(
    x: Tensor,
    target: Tensor,
    weight: jax.Array | None,
    reduction: int,
    ignore_index: int,
) -> jax.Array:
    scores = _classes_last(x)
    labels = layouts.plain(target).reshape(scores.shape[:-1])
    return _of_labels(scores, jnp.zeros(()), labels, weight, reduction, ignore_index, 0)


def _of_labels(
    scores: jax.Array,
    offset: jax.Array,
    labels: jax.Array,
    weight: jax.Array | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> jax.Array:
    """The log probabilities are `scores - offset`, which need not be stored."""
    classes, labels = scores.shape[-1], labels.astype(int)
    counts = labels != ignore_index
    effects.check(
        ((labels >= 0) & (labels < classes)) | ~counts,
        f"A target is out of range for {classes} classes.",
    )
    labels = jnp.where(counts, labels, 0).astype(jnp.int32)
    chosen = jnp.take_along_axis(scores, labels[..., None], -1, mode="clip")[..., 0]
    losses = offset - chosen
    if weight is not None:
        losses *= weight[labels]
    if smoothing:
        each = offset[..., None] - scores
        uniform = (each if weight is None else each * weight).mean(-1)
        losses = (1 - smoothing) * losses + smoothing * uniform
    losses = jnp.where(counts, losses, 0)
    if reduction != _MEAN:
        return losses if reduction == _NONE else losses.sum()
    shares = counts if weight is None else jnp.where(counts, weight[labels], 0)
    return losses.sum() / shares.sum(dtype=losses.dtype)
