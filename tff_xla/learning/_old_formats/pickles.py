"""The formats 1 and 2 named a public class or function by its private module."""

import sys
import types
from collections.abc import Mapping

_MODULES = """
    _aggregators _algorithms _checkpoints _clipping _data _evaluation _flax _history
    _model _privacy _process _store _training
    _aggregators.accounting _aggregators.aggregators _aggregators.clipping
    _aggregators.privacy _algorithms.algorithms _algorithms.buffered _algorithms.client
    _algorithms.custom _algorithms.evaluation _algorithms.process _algorithms.state
    _data.partitions _data.splits _data.store _models.equinox_modules
    _models.flax_modules _models.keras_models _models.model _training.checkpoints
    _training.history _training.loop _training.sweeps
"""


def install(public: Mapping[str, object]) -> None:
    """Lets each of those modules, made anew if it is gone, find the public names."""

    def find(name: str) -> object:
        if name not in public:
            raise AttributeError(name)
        return public[name]

    for path in _MODULES.split():
        name = f"tff_xla.learning.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name)))["__getattr__"] = find
