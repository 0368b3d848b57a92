"""Compiles TensorFlow Federated computations into one XLA program."""

import importlib
from typing import TYPE_CHECKING

from tff_xla import native
from tff_xla._src import old_pickles as _old_pickles
from tff_xla._src import pickles as _pickles
from tff_xla._src.base.errors import FallbackWarning
from tff_xla._src.compiler.planning import federated_stack
from tff_xla._src.compiler.planning.load import load
from tff_xla._src.entry_points.explain import explain
from tff_xla._src.entry_points.to_jax import pack, to_jax
from tff_xla._src.entry_points.verify import verify
from tff_xla._src.frontends.fingerprints import fingerprint
from tff_xla._src.frontends.jax import capture, computation
from tff_xla._src.pickles import from_pickled
from tff_xla._src.runtime.client_data.population import Population
from tff_xla._src.runtime.contexts.async_context import (
    create_async_local_xla_execution_context,
    set_async_local_xla_execution_context,
)
from tff_xla._src.runtime.contexts.sync_context import (
    create_sync_local_xla_execution_context,
    set_sync_local_xla_execution_context,
)
from tff_xla._src.runtime.execution.deferred_checks import deferred_checks
from tff_xla._src.values.structures import type_of

__all__ = [
    "FallbackWarning",
    "Population",
    "capture",
    "computation",
    "create_async_local_xla_execution_context",
    "create_sync_local_xla_execution_context",
    "deferred_checks",
    "explain",
    "federated_stack",
    "fingerprint",
    "from_pickled",
    "load",
    "native",
    "pack",
    "set_async_local_xla_execution_context",
    "set_sync_local_xla_execution_context",
    "to_jax",
    "type_of",
    "verify",
]

for _name in {*__all__} - {"native"}:  # A pickle then names this module.
    globals()[_name].__module__ = __name__
_pickles.install()
_old_pickles.install()

if TYPE_CHECKING:
    from tff_xla import data as data
    from tff_xla import learning as learning
else:

    def __getattr__(name: str) -> object:
        # These need extras, so they are imported on first use, and not by `*`.
        if name in ("data", "learning"):
            return importlib.import_module(f"tff_xla.{name}")
        raise AttributeError(f"module 'tff_xla' has no attribute {name!r}")
