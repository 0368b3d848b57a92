"""Ready algorithms, aggregators and a training loop. They need the extra `learning`."""

import sys

from tff_xla.learning._aggregators.aggregators import (
    Aggregator,
    mean,
    median,
    quantize,
    trimmed_mean,
    zero_non_finite,
)
from tff_xla.learning._aggregators.clipping import adaptive_clip, clip
from tff_xla.learning._aggregators.privacy import epsilon, private_mean
from tff_xla.learning._algorithms.algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from tff_xla.learning._algorithms.evaluation import Evaluation
from tff_xla.learning._algorithms.process import Process, State
from tff_xla.learning._data.splits import (
    population,
    split_dirichlet,
    split_iid,
    split_shards,
)
from tff_xla.learning._data.store import ClientStore
from tff_xla.learning._models.flax_modules import from_linen, from_nnx
from tff_xla.learning._models.model import Model
from tff_xla.learning._training.checkpoints import load_checkpoint, save_checkpoint
from tff_xla.learning._training.history import History
from tff_xla.learning._training.loop import train

__all__ = [
    "Aggregator",
    "ClientStore",
    "Evaluation",
    "History",
    "Model",
    "Process",
    "State",
    "adaptive_clip",
    "clip",
    "epsilon",
    "fed_avg",
    "fed_prox",
    "fed_sgd",
    "from_linen",
    "from_nnx",
    "load_checkpoint",
    "mean",
    "median",
    "population",
    "private_mean",
    "quantize",
    "save_checkpoint",
    "scaffold",
    "split_dirichlet",
    "split_iid",
    "split_shards",
    "train",
    "trimmed_mean",
    "zero_non_finite",
]

# Pickles of earlier releases name the modules that these classes were in then.
for _name in ("_history", "_model", "_process", "_store"):
    sys.modules[f"{__name__}.{_name}"] = sys.modules[__name__]
