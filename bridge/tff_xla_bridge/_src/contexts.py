"""The execution contexts, under the names that `tff.backends.native` gives its own."""

from __future__ import annotations

import asyncio
import operator
import os
from typing import Any

import tensorflow_federated as tff

from tff_xla_bridge._src import calls, interpreter, waiting, worker

_CACHE_BYTES = 2**31


class _SyncContext(tff.framework.SyncContext):
    def __init__(self, caller: calls.Caller) -> None:
        self._caller = caller

    def invoke(self, comp: Any, arg: Any) -> Any:
        if asyncio.iscoroutine(arg):
            raise TypeError("Await the argument, or use the async context.")
        patience = waiting.Patience()
        try:
            result, warnings = self._caller.call(comp, arg, patience)
        finally:
            patience.cancel()
        calls.show(warnings)
        return result


class _AsyncContext(tff.framework.AsyncContext):
    def __init__(self, caller: calls.Caller) -> None:
        self._caller = caller

    async def invoke(self, comp: Any, arg: Any) -> Any:
        if asyncio.iscoroutine(arg):
            arg = await arg
        patience = waiting.Patience()
        try:
            result, warnings = await asyncio.to_thread(
                self._caller.call, comp, arg, patience
            )
        finally:
            patience.cancel()
        calls.show(warnings)
        return result


def _caller(
    default_num_clients: int,
    max_concurrent_computation_calls: int,
    python: str | os.PathLike[str] | None,
    strict: bool,
    cache_bytes: int,
    verify: int,
) -> calls.Caller:
    sizes = {
        "default_num_clients": default_num_clients,
        "cache_bytes": cache_bytes,
        "verify": verify,
    }
    for name, size in sizes.items():
        if operator.index(size) < 0:
            raise ValueError(f"`{name}` must be at least 0, got {size}.")
    threads = operator.index(max_concurrent_computation_calls)
    threads = threads if threads > 0 else worker.default_threads()
    options = worker.Options(interpreter.find(python), threads, strict, cache_bytes)
    return calls.Caller(operator.index(default_num_clients), options, verify)


def create_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
) -> tff.framework.SyncContext:
    """Returns a context that runs each computation on `tff_xla`, in a child process.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: If positive, how many clients this process's
            TensorFlow reads or runs at once.
        stream_structs: Has no effect, since a value of any size can cross.
        python: The Python that has `tff_xla`. By default, `$TFF_XLA_PYTHON`.
        strict: Raise `NotImplementedError`, instead of warning, where the worker
            cannot run a leaf or a computation. Leaves that open data are exempt.
        cache_bytes: How much client data each of the two processes may keep.
        verify: How many of each computation's first calls also run on native. A
            difference gives a `RuntimeWarning`.
    """
    limit = max_concurrent_computation_calls
    return _SyncContext(
        _caller(default_num_clients, limit, python, strict, cache_bytes, verify)
    )


def create_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
) -> tff.framework.AsyncContext:
    """As `create_sync_local_cpp_execution_context`, but calls are awaited."""
    limit = max_concurrent_computation_calls
    return _AsyncContext(
        _caller(default_num_clients, limit, python, strict, cache_bytes, verify)
    )


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
) -> None:
    """Makes a new sync context the default of this thread."""
    context = create_sync_local_cpp_execution_context(
        default_num_clients,
        max_concurrent_computation_calls,
        stream_structs,
        python=python,
        strict=strict,
        cache_bytes=cache_bytes,
        verify=verify,
    )
    tff.framework.set_default_context(context)


def set_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
) -> None:
    """Makes a new async context the default of this thread."""
    context = create_async_local_cpp_execution_context(
        default_num_clients,
        max_concurrent_computation_calls,
        stream_structs,
        python=python,
        strict=strict,
        cache_bytes=cache_bytes,
        verify=verify,
    )
    tff.framework.set_default_context(context)
