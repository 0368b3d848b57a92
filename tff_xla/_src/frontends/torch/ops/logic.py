"""Comparisons, Boolean and bitwise ops, and choices between elements."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from tff_xla._src.frontends.torch.ops.operands import (
    Result,
    Scalar,
    cast,
    is_float,
    promoted,
    promoting,
)
from tff_xla._src.frontends.torch.ops.registry import pointwise, rule
from tff_xla._src.passes import effects


def _compare(fn: Callable[..., jax.Array], x: Scalar, y: Scalar) -> jax.Array:
    return fn(*promoted(x, y))


for _name, _fn in {
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
}.items():
    pointwise(_name)(functools.partial(_compare, _fn))
for _name in ("and", "not", "or", "xor"):
    promoting(f"logical_{_name}")(getattr(jnp, f"logical_{_name}"))
    promoting(f"bitwise_{_name}")(getattr(jnp, f"bitwise_{_name}"))
for _name in ("isinf", "isnan", "signbit"):
    pointwise(_name)(getattr(jnp, _name))
promoting("bitwise_left_shift", "__lshift__")(jnp.left_shift)
promoting("bitwise_right_shift", "__rshift__")(jnp.right_shift)


@pointwise("where.self")
def _where(mask: jax.Array, x: Scalar, y: Scalar, *, result: Result) -> jax.Array:
    return jnp.where(mask, cast(x, result.dtype), cast(y, result.dtype))


@pointwise("masked_fill")
def _masked_fill(x: jax.Array, mask: jax.Array, value: Scalar) -> jax.Array:
    return jnp.where(mask, cast(value, x.dtype), x)


@pointwise("nan_to_num")
def _nan_to_num(x: jax.Array, nan: Scalar, high: Scalar, low: Scalar) -> jax.Array:
    if not is_float(x):
        return jnp.nan_to_num(x, nan=nan or 0, posinf=high, neginf=low)
    limits = jnp.finfo(x.dtype)
    above = cast(limits.max if high is None else high, x.dtype)
    below = cast(limits.min if low is None else low, x.dtype)
    other = jnp.where(jnp.isnan(x), cast(nan or 0, x.dtype), below)
    return jnp.where(jnp.isfinite(x), x, jnp.where(x > 0, above, other))


@rule("isin")
def _isin(
    x: Scalar, among: Scalar, *, assume_unique: bool = False, invert: bool = False
) -> jax.Array:
    del assume_unique  # Only a hint for speed.
    x, among = promoted(x, among)
    return jnp.any(jnp.expand_dims(x, -1) == jnp.ravel(among), -1) ^ invert


@rule("_assert_async")
def _assert(
    ok: jax.Array, message: str = "An assertion in PyTorch code fails."
) -> None:
    effects.check(ok != 0, message)
