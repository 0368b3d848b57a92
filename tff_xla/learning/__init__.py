"""Ready algorithms, aggregators and a training loop. They need the extra `learning`."""

from tff_xla.learning._aggregators import (
    Aggregator,
    mean,
    median,
    quantize,
    trimmed_mean,
    zero_non_finite,
)
from tff_xla.learning._algorithms import fed_avg, fed_prox, fed_sgd, scaffold
from tff_xla.learning._checkpoints import load_checkpoint, save_checkpoint
from tff_xla.learning._clipping import adaptive_clip, clip
from tff_xla.learning._data import (
    population,
    split_dirichlet,
    split_iid,
    split_shards,
)
from tff_xla.learning._evaluation import Evaluation
from tff_xla.learning._flax import from_linen, from_nnx
from tff_xla.learning._history import History
from tff_xla.learning._model import Model
from tff_xla.learning._privacy import epsilon, private_mean
from tff_xla.learning._process import Process, State
from tff_xla.learning._store import ClientStore
from tff_xla.learning._training import train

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
