"""Local computations that users write in JAX.

Read `decorator` first. It uses `closures` to fix the function's Python variables,
`signature` to find its result's type, `conversions` to give it pytrees in place of flat
values, and `environment` to run it with the user's default dtypes.

`definitions` holds the function to its first trace. `traces` takes that trace, with
`outlines` in place of sequences, and `replay` evaluates it at a call's sizes.
"""

from tff_xla._src.frontends.jax.closures import capture
from tff_xla._src.frontends.jax.decorator import computation
