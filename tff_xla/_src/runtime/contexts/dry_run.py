"""Finds what a call would run and where, without making it."""

import functools
from collections.abc import Mapping, Sequence

import federated_language as fl
import jax
import numpy as np
from jax.sharding import Mesh

from tff_xla._src.base.types import PyTree
from tff_xla._src.compiler import lowering
from tff_xla._src.runtime.contexts.async_context import AsyncContext
from tff_xla._src.runtime.contexts.sync_context import SyncContext
from tff_xla._src.runtime.devices import meshes

Call = tuple[fl.framework.ConcreteComputation, PyTree]


class _Capture(fl.framework.SyncContext):
    def invoke(self, comp: fl.Computation, arg: object) -> Call:
        return comp, arg


def require_computation(value: object, caller: str) -> None:
    """Refuses a plain function, which would be run."""
    kinds = fl.framework.ConcreteComputation, fl.framework.PolymorphicComputation
    if not isinstance(value, kinds):
        raise TypeError(
            f"`{caller}` takes a computation, not a {type(value).__name__}. Make one "
            "with `fl.federated_computation`, `tff_xla.computation` or `tff_xla.load`."
        )


def capture(
    comp: fl.Computation, args: Sequence[object], kwargs: Mapping[str, object]
) -> Call:
    """Returns the concrete computation of a call, and its one argument."""
    with fl.framework.get_context_stack().install(_Capture()):
        return comp(*args, **kwargs)


def context(mesh: Mesh | None = None) -> SyncContext:
    """Returns this thread's context, moved to `mesh`; without either, one device's."""
    current = fl.framework.get_context_stack().current
    if isinstance(current, AsyncContext):
        current = current.sync
    if not isinstance(current, SyncContext):
        first = np.array(jax.local_devices()[:1])
        mesh = Mesh(first, (lowering.AXIS,)) if mesh is None else mesh
        return _made(0, mesh, None)
    if mesh is None:
        return current
    return _made(current.default_num_clients, mesh, current.devices.options.chunk_size)


@functools.lru_cache(maxsize=16)
def _made(count: int, mesh: Mesh, chunk_size: int | None) -> SyncContext:
    return SyncContext(count, meshes.choose(mesh, chunk_size))
