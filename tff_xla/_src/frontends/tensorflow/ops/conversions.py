"""Ops that change the dtype, and those between complex numbers and their parts."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base.types import Array
from tff_xla._src.frontends.tensorflow.arrays import rounding
from tff_xla._src.frontends.tensorflow.graph import Node, rule


@rule("Cast", defaults={"Truncate": False})
def _cast(node: Node, x: Any) -> Array:
    dtype = node["DstT"]
    if x.dtype == dtype:
        return x
    if np.dtype(object) in (x.dtype, dtype):
        raise ValueError("Cast does not convert between strings and numbers.")
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = jnp.real(x)
    if jnp.issubdtype(x.dtype, jnp.inexact):
        if dtype.kind in "iu":
            return _to_integer(x, dtype)
        if node["Truncate"] and dtype.kind != "b":
            raise NotImplementedError("Cast does not support `Truncate`.")
    # XLA would skip a shorter dtype, and take a product with a mask for a selection.
    return rounding.rounded(x.astype(dtype))


@functools.partial(jax.jit, static_argnames="dtype")
def _to_integer(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Converts as x86 does, where XLA would saturate and turn NaN into zero."""
    x = x.astype(jnp.promote_types(x.dtype, np.float32))
    if dtype == np.uint64:
        wrapped = _to_integer(x, np.dtype(np.int64)).astype(dtype)
        return jnp.where(x >= 2.0**63, x.astype(dtype), wrapped)
    wide = np.iinfo(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    fits = x < -float(wide.min)
    return jnp.where(fits, x.astype(wide.dtype), wide.min).astype(dtype)


@rule("Bitcast")
def _bitcast(node: Node, x: jax.Array) -> jax.Array:
    dtype = node["type"]
    if x.dtype == dtype:
        return x
    if {x.dtype.kind, dtype.kind}.isdisjoint("bc"):
        return lax.bitcast_convert_type(x, dtype)
    # XLA reinterprets neither booleans nor complex numbers, but `view` can.
    if x.dtype.itemsize < dtype.itemsize:
        return x.view(dtype).squeeze(-1)
    parts = x[..., None].view(dtype)
    return parts.squeeze(-1) if x.dtype.itemsize == dtype.itemsize else parts


_COMPLEX: dict[str, Callable[..., jax.Array]] = {
    "Angle": jnp.angle,
    "Complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "ComplexAbs": jnp.abs,
    "Conj": jnp.conj,
    "Imag": jnp.imag,
    "Real": jnp.real,
}


@rule(*_COMPLEX)
def _complex(node: Node, *operands: jax.Array) -> jax.Array:
    return _COMPLEX[node.op](*operands)
