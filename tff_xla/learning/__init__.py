"""Ready algorithms, aggregators and a training loop. They need the extra `learning`.

Make a `Model` from a loss, and a `population` from your data. An algorithm, such as
`fed_avg`, turns the model into a `Process`, and `train` runs its rounds.

`algorithm` makes a process from a step of your own.
"""

# This package uses only the public API. Read `_algorithms/process.py` first.

import sys

from tff_xla.learning._aggregators import (
    Aggregator,
    adaptive_clip,
    clip,
    epsilon,
    mean,
    median,
    noise_multiplier,
    private_ftrl,
    private_mean,
    quantize,
    trimmed_mean,
    zero_non_finite,
)
from tff_xla.learning._algorithms import (
    Client,
    Evaluation,
    Process,
    Report,
    State,
    algorithm,
    fed_avg,
    fed_buff,
    fed_prox,
    fed_sgd,
    scaffold,
)
from tff_xla.learning._data import (
    ClientStore,
    plot_split,
    population,
    split_dirichlet,
    split_iid,
    split_like,
    split_shards,
)
from tff_xla.learning._models import (
    Model,
    from_equinox,
    from_keras,
    from_linen,
    from_nnx,
)
from tff_xla.learning._training import (
    History,
    load_checkpoint,
    load_weights,
    plot_sweep,
    save_checkpoint,
    sweep,
    train,
)

__all__ = [
    "Aggregator",
    "Client",
    "ClientStore",
    "Evaluation",
    "History",
    "Model",
    "Process",
    "Report",
    "State",
    "adaptive_clip",
    "algorithm",
    "clip",
    "epsilon",
    "fed_avg",
    "fed_buff",
    "fed_prox",
    "fed_sgd",
    "from_equinox",
    "from_keras",
    "from_linen",
    "from_nnx",
    "load_checkpoint",
    "load_weights",
    "mean",
    "median",
    "noise_multiplier",
    "plot_split",
    "plot_sweep",
    "population",
    "private_ftrl",
    "private_mean",
    "quantize",
    "save_checkpoint",
    "scaffold",
    "split_dirichlet",
    "split_iid",
    "split_like",
    "split_shards",
    "sweep",
    "train",
    "trimmed_mean",
    "zero_non_finite",
]

# A pickle names the private module that defined a class or a function. These modules of
# earlier releases are gone. Four more are now folders, which export the same names.
_GONE = "checkpoints clipping evaluation flax history model privacy process store"
for _name in _GONE.split():
    sys.modules[f"{__name__}._{_name}"] = sys.modules[__name__]
