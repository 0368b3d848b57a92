"""Computations as JAX functions, for `jit`, `grad`, `vmap` and `scan`."""

from tff_xla._src.to_jax.function import to_jax
from tff_xla._src.to_jax.traced_arguments import pack
