"""Runs a process for many rounds, records its metrics, and writes checkpoints.

Read `train` in `loop.py` first; `runs.py` draws its cohorts, and `sweeps.py` calls it
for a grid. `checkpoints.py` has the format of a checkpoint, and
`folders.py` makes sure that no file of the user's is deleted with an old one.
"""

from tff_xla.learning._training.checkpoints import (
    load_checkpoint,
    load_weights,
    save_checkpoint,
)
from tff_xla.learning._training.history import History
from tff_xla.learning._training.loop import train
from tff_xla.learning._training.sweeps import plot_sweep, sweep
