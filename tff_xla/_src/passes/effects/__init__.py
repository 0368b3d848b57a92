"""Checks, unseeded randomness, the clock and callbacks, inside pure compiled code.

Compiled code cannot raise an exception or keep a counter. So local computations call
the functions in `primitives`, which leave a marker in the jaxpr. `discharge` then
evaluates that jaxpr with a `State`, which each marker reads or updates, and which the
program returns. On concrete values the primitives act at once.

Read `primitives` first, then `discharge`. `callbacks` handles JAX's own callbacks, and
`turns` numbers the runs of a local computation.
"""

from tff_xla._src.passes.effects import turns
from tff_xla._src.passes.effects.callbacks import calls_host
from tff_xla._src.passes.effects.discharge import (
    Failures,
    State,
    discharge,
    initial_state,
)
from tff_xla._src.passes.effects.primitives import (
    check,
    find_draws,
    fresh_bits,
    has_effects,
    now,
)
