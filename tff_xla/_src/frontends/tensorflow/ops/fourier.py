"""Fast Fourier transforms over the last one, two or three axes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tff_xla._src.frontends.tensorflow.graph import Node, rule
from tff_xla._src.frontends.tensorflow.values import tensors

_RANKS = {"": 1, "2D": 2, "3D": 3}


@rule(*(kind + rank for kind in ("FFT", "IFFT") for rank in _RANKS))
def _complex(node: Node, x: jax.Array) -> jax.Array:
    inverse, _, rank = node.op.partition("FFT")
    if 0 in x.shape:
        return x
    kind = lax.FftType.IFFT if inverse else lax.FftType.FFT
    return lax.fft(x, kind, x.shape[-_RANKS[rank] :])


def _cropped(x: jax.Array, sizes: tuple[Any, ...]) -> jax.Array:
    return lax.slice(x, [0] * x.ndim, x.shape[: -len(sizes)] + sizes)


@rule(*("RFFT" + rank for rank in _RANKS))
def _from_real(node: Node, x: jax.Array, length: jax.Array) -> jax.Array:
    sizes = tensors.shape(length, "the length of the transform")
    return lax.fft(_cropped(x, sizes), lax.FftType.RFFT, sizes)


@rule(*("IRFFT" + rank for rank in _RANKS))
def _to_real(node: Node, x: jax.Array, length: jax.Array) -> jax.Array:
    sizes: Any = tensors.shape(length, "the length of the transform")
    half = _cropped(x, (*sizes[:-1], sizes[-1] // 2 + 1))
    return jnp.fft.irfftn(half, sizes, range(-len(sizes), 0))
