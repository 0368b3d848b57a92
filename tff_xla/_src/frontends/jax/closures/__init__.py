"""Lets a function see its Python variables as they were when it was captured.

A polymorphic computation is first traced when it is used, and by then a learning rate
in a loop variable or a config has moved on. Copies of Python objects can never be
complete, so add no kinds of them: `definitions` finds the changes after a first trace.

Read `snapshots` first: it decides whether to run the function itself or a copy. `graph`
records all that a function reaches, `copies` makes those objects anew from the record,
and `kinds` says how to read and to copy each kind of Python object.
"""

from tff_xla._src.frontends.jax.closures.code import is_users_file
from tff_xla._src.frontends.jax.closures.snapshots import (
    capture,
    checked,
    recording,
    share_with_callbacks,
)
