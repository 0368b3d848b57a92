"""Exact sums of 32-bit integers without 64-bit types, which a TPU lacks.

Each integer is written as four digits of base 256, and each digit is summed apart.
The sums cannot overflow with fewer than eight million clients.
"""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

_POWERS = 256 ** np.arange(4)


def type_of(type_spec: fl.TensorType) -> fl.TensorType:
    """Returns the type of the digits of a tensor."""
    shape = None if type_spec.shape is None else (len(_POWERS), *type_spec.shape)
    return fl.TensorType(np.int32, shape)


def split(x: ArrayLike) -> jax.Array:
    """Stacks the digits of `x`, the lowest first. They all have its sign."""
    x = jnp.asarray(x)
    x = x.astype(np.int32) if x.dtype.itemsize < 4 else x
    base = x.dtype.type(256)
    digits = [lax.rem(lax.div(x, x.dtype.type(power)), base) for power in _POWERS]
    return jnp.stack(digits).astype(np.int32)


def to_float(sums: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Returns the scalar that the sums of digits stand for."""
    return jnp.sum(jnp.asarray(sums, dtype) * _POWERS.astype(dtype))


def remainder(sums: jax.Array, modulus: ArrayLike) -> jax.Array:
    """Returns what the sums stand for, modulo `modulus`. None may be negative."""
    modulus = jnp.asarray(modulus).astype(np.uint32)

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.where(a >= modulus - b, a - (modulus - b), a + b)

    *lower, total = (digit % modulus for digit in jnp.asarray(sums, np.uint32))
    for digit in reversed(lower):
        total = lax.fori_loop(np.int32(0), np.int32(8), lambda _, x: add(x, x), total)
        total = add(total, digit)
    return total
