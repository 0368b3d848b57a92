"""Runs a TensorFlow Federated 0.87 program on `tff_xla`, in a worker process.

TFF 0.87 cannot share a process with a current JAX. So the worker runs in another Python
environment, which has `tff_xla`, and which `$TFF_XLA_PYTHON` names. Set the context
after importing TFF, and change nothing else:

    import tensorflow_federated as tff
    import tff_xla_bridge

    tff_xla_bridge.set_sync_local_cpp_execution_context()
"""

from tff_xla_bridge._src.contexts import (
    create_async_local_cpp_execution_context,
    create_sync_local_cpp_execution_context,
    set_async_local_cpp_execution_context,
    set_sync_local_cpp_execution_context,
)
from tff_xla_bridge._src.errors import FallbackWarning

__all__ = [
    "FallbackWarning",
    "create_async_local_cpp_execution_context",
    "create_sync_local_cpp_execution_context",
    "set_async_local_cpp_execution_context",
    "set_sync_local_cpp_execution_context",
]

FallbackWarning.__module__ = __name__  # A pickle then names this module.
