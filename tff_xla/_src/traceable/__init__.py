"""Computations as JAX functions, for `jit`, `grad`, `vmap` and `scan`."""

from tff_xla._src.traceable.function import to_jax
from tff_xla._src.traceable.reading import pack

__all__ = ["pack", "to_jax"]
