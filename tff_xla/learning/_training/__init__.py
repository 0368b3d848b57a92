"""Runs a process for many rounds, records its metrics, and writes checkpoints.

Read `train` in `loop.py` first. `cohorts.py` draws each cohort or has `samplers.py` ask
for it, `rounds.py` runs the process on it, and `recorder.py` keeps the metrics.
`sweeps.py` trains for a grid, and `comparisons.py` makes tables and plots of the runs.

`resuming.py` goes on from a checkpoint if `identity.py` shows that it is of this run.
`checkpoints.py` has the format, and `folders.py` makes sure that no file of the user's
is deleted with an old one.
"""

from tff_xla.learning._training.checkpoints import (
    load_checkpoint,
    load_weights,
    save_checkpoint,
)
from tff_xla.learning._training.comparisons import plot_sweep, sweep_table
from tff_xla.learning._training.history import History
from tff_xla.learning._training.loop import train
from tff_xla.learning._training.sweeps import sweep
