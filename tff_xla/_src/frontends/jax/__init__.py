"""Leaves that users write in JAX."""

from tff_xla._src.frontends.jax.closures import capture
from tff_xla._src.frontends.jax.decorator import computation
