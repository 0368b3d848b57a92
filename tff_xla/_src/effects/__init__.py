"""Checks, unseeded randomness, the clock and callbacks, inside pure compiled code.

Leaves use the primitives anywhere. `discharge` then threads a `State`
through the traced code, which also orders the user's callbacks. On concrete values
the primitives act at once.
"""

from tff_xla._src.effects import turns
from tff_xla._src.effects.callbacks import calls_host
from tff_xla._src.effects.discharge import Failures, State, discharge, initial_state
from tff_xla._src.effects.primitives import (
    check,
    find_draws,
    fresh_bits,
    has_effects,
    now,
)
from tff_xla._src.tracebacks import of_error as message_of
