"""Lets a function see its Python variables as they were when it was captured.

TFF traces a local computation once, where it is defined. Ours are traced again for each
call's shapes, and by then a learning rate in a loop variable or a config has moved on.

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
