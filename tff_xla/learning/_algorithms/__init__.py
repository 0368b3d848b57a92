"""The training algorithms, and evaluation.

All algorithms share one round, which is in `process.py`; read that first. They differ
only in what a client does. `client_update.py` has the parts for that, and
`algorithms.py` puts them together as FedAvg, FedProx, SCAFFOLD and FedSGD.

To add an algorithm, copy `fed_prox` in `algorithms.py` and change what its client does.
Export it here and in `learning/__init__.py`, name it in `docs/learning.md`, and compare
it with a NumPy loop in `tests/learning/test_algorithms.py`.
"""

from tff_xla.learning._algorithms.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from tff_xla.learning._algorithms.evaluation import Evaluation
from tff_xla.learning._algorithms.process import Process, State
