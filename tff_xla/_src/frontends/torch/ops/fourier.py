"""Fourier transforms, and the parts of complex numbers."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.torch.ops.registry import pointwise, rule

pointwise("complex")(lambda *parts: lax.complex(*jnp.broadcast_arrays(*parts)))
pointwise("polar")(lambda r, a: lax.complex(r * jnp.cos(a), r * jnp.sin(a)))
pointwise("_conj", "_conj_physical")(jnp.conj)
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))
rule("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))


def _scaled(y: jax.Array, sizes: Sequence[Size], normalization: int) -> jax.Array:
    """Divides by 1, by the root of the number of points, or by that number."""
    return y / int(math.prod(sizes)) ** (normalization / 2)


@rule("_fft_c2c")
def _complex_to_complex(
    x: jax.Array, dims: Sequence[int], normalization: int, forward: bool
) -> jax.Array:
    for dim in dims:
        x = (
            jnp.fft.fft(x, axis=dim)
            if forward
            else jnp.fft.ifft(x, None, dim, "forward")
        )
    return _scaled(x, [x.shape[dim] for dim in dims], normalization)


@rule("_fft_r2c")
def _real_to_complex(
    x: jax.Array, dims: Sequence[int], normalization: int, onesided: bool
) -> jax.Array:
    y = (jnp.fft.rfft if onesided else jnp.fft.fft)(x, axis=dims[-1])
    y = _complex_to_complex(y, dims[:-1], 0, True)
    return _scaled(y, [x.shape[dim] for dim in dims], normalization)


@rule("_fft_c2r")
def _complex_to_real(
    x: jax.Array, dims: Sequence[int], normalization: int, size: Size
) -> jax.Array:
    x = _complex_to_complex(x, dims[:-1], 0, False)
    y = jnp.fft.irfft(x, int(size), dims[-1], "forward")
    return _scaled(y, [y.shape[dim] for dim in dims], normalization)
