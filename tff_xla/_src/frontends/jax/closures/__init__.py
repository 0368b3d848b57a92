"""Lets a function see its Python variables as they were when it was captured.

TFF traces a leaf once, where it is defined. Ours are traced again for each call's
shapes, and by then a learning rate in a loop variable or a config has moved on.

`kinds` says how to read and to copy each kind of Python object, `graph` records all
that a function reaches, `copies` makes those objects anew from the record, and
`snapshots` decides which to use.
"""

from tff_xla._src.frontends.jax.closures.snapshots import (
    capture,
    recording,
    share_with_callbacks,
)
