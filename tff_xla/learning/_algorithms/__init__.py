"""The training algorithms, and evaluation.

All algorithms share one round, which is in `process.py`; read that first. They differ
only in the two steps that `algorithm`, in `custom.py`, is given. `client.py` has what a
client's step can do, and `steps.py` runs both steps and checks their results.

To add an algorithm, write it as those in `examples/algorithms/` are written. To make it
a ready one, put it in `algorithms.py`, export it here and in `learning/__init__.py`,
name it in the manual, and compare it with a NumPy loop in `tests/learning/`.
"""

from tff_xla.learning._algorithms.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from tff_xla.learning._algorithms.buffered import fed_buff
from tff_xla.learning._algorithms.client import Client, Report
from tff_xla.learning._algorithms.custom import algorithm
from tff_xla.learning._algorithms.evaluation import Evaluation
from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._algorithms.state import State
