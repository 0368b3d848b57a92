"""The training algorithms, and evaluation.

All algorithms share one round, in `federated_round.py`; read that first, and then
`process.py`, which runs it. They differ only in what `algorithm`, in `custom.py`, is
given. `steps.py` and `server.py` run the two steps and check their results. `client.py`
has what a client's step can do, with the help of `gradients.py`, `origins.py` and
`trainer.py`, which also names the key streams. `stacks.py` gives the server's step a
row for each client, and `parts.py` has masks.

To add an algorithm, write it as those in `examples/algorithms/` are written. To make it
a ready one, put it in `algorithms.py`, export it here and in `learning/__init__.py`,
name it in the manual, and compare it with a NumPy loop in `tests/learning/`. A test in
`test_public_names.py` checks that it does nothing that a user's algorithm could not.
"""

from tff_xla.learning._algorithms.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from tff_xla.learning._algorithms.buffered import fed_buff
from tff_xla.learning._algorithms.client import Client
from tff_xla.learning._algorithms.custom import algorithm
from tff_xla.learning._algorithms.evaluation import Evaluation
from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._algorithms.report import Report
from tff_xla.learning._algorithms.state import State
