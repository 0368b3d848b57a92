"""Leaves that users write in JAX."""

from tff_xla._src.leaves.jax.closures import capture
from tff_xla._src.leaves.jax.decorator import computation

__all__ = ["capture", "computation"]
