"""Finds what a call would run and where, without making it."""

import functools
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import lowering
from tff_xla._src.contexts import async_context, sync_context
from tff_xla._src.devices import meshes


class _Capture(fl.framework.SyncContext):
    def invoke(self, comp: Any, arg: Any) -> Any:
        return comp, arg


def require_computation(value: Any, caller: str) -> None:
    """Refuses a plain function, which would be run."""
    kinds = fl.framework.ConcreteComputation, fl.framework.PolymorphicComputation
    if not isinstance(value, kinds):
        raise TypeError(
            f"`{caller}` takes a computation, not a {type(value).__name__}. Make one "
            "with `fl.federated_computation`, `tff_xla.computation` or `tff_xla.load`."
        )


def capture(computation: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the concrete computation of a call, and its one argument."""
    with fl.framework.get_context_stack().install(_Capture()):
        return computation(*args, **kwargs)


def context(mesh: jax.sharding.Mesh | None = None) -> sync_context.SyncContext:
    """Returns this thread's context, moved to `mesh`; without either, one device's."""
    current = fl.framework.get_context_stack().current
    if isinstance(current, async_context.AsyncContext):
        current = current._sync
    if not isinstance(current, sync_context.SyncContext):
        first = np.array(jax.local_devices()[:1])
        mesh = jax.sharding.Mesh(first, (lowering.AXIS,)) if mesh is None else mesh
        return _made(0, mesh, None)
    if mesh is None:
        return current
    return _made(current.default_num_clients, mesh, current.devices.options.chunk_size)


@functools.lru_cache(maxsize=16)
def _made(count: int, mesh: jax.sharding.Mesh, chunk_size: int | None) -> Any:
    return sync_context.SyncContext(count, meshes.choose(mesh, chunk_size))
