"""The async context."""

import asyncio
import inspect
from collections.abc import Coroutine
from concurrent import futures
from typing import Any

import federated_language as fl
import jax

from tff_xla._src.client_data import client_values, host_copies, per_client
from tff_xla._src.contexts import sync_context, thread_settings
from tff_xla._src.devices import meshes


class AsyncContext(fl.framework.AsyncContext):
    """Runs each call in a thread, so one packs its clients while another computes."""

    def __init__(self, sync: sync_context.SyncContext, limit: int) -> None:
        self._sync = sync
        if sync.devices.mesh.is_multi_process:
            limit = 1  # All hosts must launch their programs in one order.
        self._threads = futures.ThreadPoolExecutor(
            limit if limit > 0 else None, "tff_xla"
        )

    def invoke(self, comp: Any, arg: Any) -> Coroutine[Any, Any, Any]:
        # The caller may fill its arrays again before it awaits the call.
        return self._invoke(comp, host_copies.of_arrays(arg))

    async def _invoke(self, comp: Any, arg: Any) -> Any:
        if inspect.isawaitable(arg):
            arg = await arg
        # A federated program takes each result apart by indexing it.
        caller = fl.framework.get_context_stack().current
        plain = isinstance(caller, fl.program.FederatedContext)
        call = thread_settings.with_current_settings(self._call)
        # Cancelling this also takes the call off the queue, if it has not started.
        return await asyncio.wrap_future(self._threads.submit(call, comp, arg, plain))

    def _call(self, comp: Any, arg: Any, plain: bool) -> Any:
        program = self._sync.program(comp, arg)
        values, count = program.flat_values(arg, self._sync.default_num_clients)
        # A call counts towards the limit until the devices have finished it.
        jax.block_until_ready(
            [x.value if isinstance(x, per_client.DeviceData) else x for x in values]
        )
        return client_values.to_python(values, program.signature.result, count, plain)


def create_async_local_xla_execution_context(
    default_num_clients: int = 0,
    *,
    mesh: jax.sharding.Mesh | None = None,
    chunk_size: int | None = None,
    max_concurrent_computation_calls: int = -1,
) -> fl.framework.AsyncContext:
    """Returns a context in which calling a computation gives a coroutine.

    Up to `max_concurrent_computation_calls` calls overlap; below 1, it is Python's
    default number of threads. The other arguments are those of the sync context.
    """
    sync = sync_context.SyncContext(
        default_num_clients, meshes.choose(mesh, chunk_size)
    )
    return AsyncContext(sync, max_concurrent_computation_calls)


def set_async_local_xla_execution_context(
    default_num_clients: int = 0,
    *,
    mesh: jax.sharding.Mesh | None = None,
    chunk_size: int | None = None,
    max_concurrent_computation_calls: int = -1,
) -> None:
    """Makes such a context this thread's default, and that of threads without one."""
    thread_settings.set_default(
        create_async_local_xla_execution_context(
            default_num_clients,
            mesh=mesh,
            chunk_size=chunk_size,
            max_concurrent_computation_calls=max_concurrent_computation_calls,
        )
    )
