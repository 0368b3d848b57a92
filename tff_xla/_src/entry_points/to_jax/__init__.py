"""Turns a computation into a JAX function, for `jit`, `grad`, `vmap` and `scan`.

A plain call assigns and packs its clients on the host. Here the data may be tracers, so
both happen inside the trace; the plan and its lowering are the same. Read `function`
first. It reads the arguments with `traced_arguments`, traces a `traced_plan.Program`,
and reports failed checks through `runtime_check`. `packed` holds the result of `pack`.
"""

from tff_xla._src.entry_points.to_jax.function import to_jax
from tff_xla._src.entry_points.to_jax.traced_arguments import pack
