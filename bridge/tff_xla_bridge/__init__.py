"""Runs a TensorFlow Federated 0.87 program on `tff_xla`, in a worker process.

TFF 0.87 cannot share a process with a current JAX. So the worker runs in another Python
environment, which `bridge/install.py` builds. Run a program as it is:

    python -m tff_xla_bridge train.py

Or, as in a notebook, set the context after importing TFF:

    import tensorflow_federated as tff
    import tff_xla_bridge

    tff_xla_bridge.set_sync_local_cpp_execution_context()
"""

import importlib
import typing

from tff_xla_bridge._src import importing as _importing
from tff_xla_bridge._src import sources as _sources

if typing.TYPE_CHECKING:
    from tff_xla_bridge._src.contexts import (
        create_async_local_cpp_execution_context,
        create_sync_local_cpp_execution_context,
        set_async_local_cpp_execution_context,
        set_sync_local_cpp_execution_context,
    )
    from tff_xla_bridge._src.errors import FallbackWarning
else:

    def __getattr__(name: str) -> object:
        """Imports TFF only on first use; see `_src/importing.py`."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # First, since under the command this imports the contexts in its turn.
        importlib.import_module("tensorflow_federated")
        home = "errors" if name == "FallbackWarning" else "contexts"
        return getattr(importlib.import_module(f"{__name__}._src.{home}"), name)


__all__ = [
    "FallbackWarning",
    "create_async_local_cpp_execution_context",
    "create_sync_local_cpp_execution_context",
    "set_async_local_cpp_execution_context",
    "set_sync_local_cpp_execution_context",
]


def __dir__() -> list[str]:
    return __all__


_importing.after_tff(_sources.record)
