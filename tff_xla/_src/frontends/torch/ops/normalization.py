"""Batch, group and layer norm. Like PyTorch, they work in float32 or more."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base import dtypes
from tff_xla._src.frontends.torch import layouts
from tff_xla._src.frontends.torch.layouts import Tensor
from tff_xla._src.frontends.torch.ops.registry import layout_rule, rule

Optional = jax.Array | None


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(dtypes.accumulation_dtype(x.dtype))


def _moments(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    mean = x.mean(axes, keepdims=True)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _normalized(
    x: jax.Array,
    mean: jax.Array,
    variance: jax.Array,
    weight: Optional,
    bias: Optional,
    eps: float,
) -> jax.Array:
    scale = lax.rsqrt(variance + eps)
    y = (x - mean) * (scale if weight is None else scale * weight)
    return y if bias is None else y + bias


@layout_rule("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_variance: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    order = layouts.channels_last(x.ndim)
    x = _wide(layouts.stored(x, order))
    # PyTorch has no gradient for the running statistics, nor through their update.
    running: Any = lax.stop_gradient([running_mean, running_variance])
    mean, variance = _moments(x, range(x.ndim - 1)) if training else running
    y = _normalized(x, _wide(mean), _wide(variance), weight, bias, eps)
    if training and running_mean is not None:
        count = jnp.asarray(math.prod(x.shape[:-1]), x.dtype)
        found = lax.stop_gradient([mean, variance * count / (count - 1)])
        running = [
            (1 - momentum) * _wide(old) + momentum * new.ravel()
            for old, new in zip(running, found, strict=True)
        ]
    return [layouts.tensor(y, order), None, None, *running]


@layout_rule("_native_batch_norm_legit_no_training")
def _with_running_statistics(
    x: Tensor,
    weight: Optional,
    bias: Optional,
    mean: jax.Array,
    variance: jax.Array,
    *options: float,
) -> list[Any]:
    return _batch_norm(x, weight, bias, mean, variance, False, *options)[:3]


@layout_rule("_native_batch_norm_legit.no_stats")
def _without_running_statistics(
    x: Tensor, weight: Optional, bias: Optional, *options: Any
) -> list[Any]:
    return _batch_norm(x, weight, bias, None, None, *options)[:3]


@layout_rule("group_norm")
def _group_norm(
    x: Tensor, groups: int, weight: Optional, bias: Optional, eps: float, _: bool
) -> Tensor:
    order = layouts.channels_last(x.ndim)
    x = _wide(layouts.stored(x, order))
    size = x.shape[-1] // groups
    grouped = x.reshape(*x.shape[:-1], groups, size)
    mean, variance = (
        jnp.repeat(moment[..., 0], size, -1)
        for moment in _moments(grouped, [*range(1, x.ndim - 1), x.ndim])
    )
    return layouts.tensor(_normalized(x, mean, variance, weight, bias, eps), order)


@rule("layer_norm")
def _layer_norm(
    x: jax.Array,
    shape: Sequence[int],
    weight: Optional,
    bias: Optional,
    eps: float,
    _: bool,
) -> jax.Array:
    x = _wide(x)
    return _normalized(x, *_moments(x, range(-len(shape), 0)), weight, bias, eps)
