"""Ready algorithms, aggregators and a training loop. They need the extra `learning`.

Make a `Model` from a loss, and a `population` from your data. An algorithm, such as
`fed_avg`, turns the model into a `Process`, and `train` runs its rounds.

`algorithm` makes a process from a step of your own.
"""

# This package imports nothing of `_src` but the front end for PyTorch.
# Read `_algorithms/__init__.py` first.

from tff_xla.data._arrays import population
from tff_xla.data._mixes import plot_split, split_like
from tff_xla.data._partitions import (
    split_classes,
    split_dirichlet,
    split_iid,
    split_shards,
    split_sorted,
)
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
from tff_xla.learning._data import ClientStore
from tff_xla.learning._models import (
    Model,
    from_equinox,
    from_keras,
    from_linen,
    from_nnx,
    from_torch,
)
from tff_xla.learning._old_formats import pickles as _old_pickles
from tff_xla.learning._training import (
    History,
    load_checkpoint,
    load_weights,
    plot_sweep,
    save_checkpoint,
    sweep,
    sweep_table,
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
    "from_torch",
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
    "split_classes",
    "split_dirichlet",
    "split_iid",
    "split_like",
    "split_shards",
    "split_sorted",
    "sweep",
    "sweep_table",
    "train",
    "trimmed_mean",
    "zero_non_finite",
]

for _name in __all__:  # A pickle then names this module.
    globals()[_name].__module__ = __name__
_old_pickles.install({_name: globals()[_name] for _name in __all__})
