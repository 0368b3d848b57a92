"""Checks, unseeded randomness and the clock, inside pure compiled code.

Leaves use the three primitives anywhere. `discharge` then threads a `State`
through the traced code. On concrete values the primitives act at once.
"""

from tff_xla._src.effects.callbacks import calls_host
from tff_xla._src.effects.discharge import Failures, State, discharge, initial_state
from tff_xla._src.effects.lines import of_error as message_of
from tff_xla._src.effects.primitives import check, fresh_bits, has_effects, now

__all__ = [
    "Failures",
    "State",
    "calls_host",
    "check",
    "discharge",
    "fresh_bits",
    "has_effects",
    "initial_state",
    "message_of",
    "now",
]
