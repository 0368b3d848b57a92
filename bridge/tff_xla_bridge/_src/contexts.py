"""The execution contexts, under the names that `tff.backends.native` gives its own."""

from __future__ import annotations

import asyncio
import operator
import os
from typing import Any

import tensorflow_federated as tff

from tff_xla_bridge._src import calls, defaults, interpreter, worker
from tff_xla_bridge._src.cancellation import CancelToken

_CACHE_BYTES = 2**31

# The command's flags, which take the place of each context's own arguments.
overrides: dict[str, Any] = {}


class _SyncContext(tff.framework.SyncContext):
    def __init__(self, options: worker.Options) -> None:
        self._call = calls.Caller(options).call

    def invoke(self, comp: tff.Computation, arg: object) -> object:
        if asyncio.iscoroutine(arg):
            raise TypeError("Await the argument, or use the async context.")
        with CancelToken() as token:
            result, warnings = self._call(comp, arg, token)
        calls.show(warnings)
        return result


class _AsyncContext(tff.framework.AsyncContext):
    def __init__(self, options: worker.Options) -> None:
        self._call = calls.Caller(options).call

    async def invoke(self, comp: tff.Computation, arg: object) -> object:
        if asyncio.iscoroutine(arg):
            arg = await arg
        with CancelToken() as token:
            result, warnings = await asyncio.to_thread(self._call, comp, arg, token)
        calls.show(warnings)
        return result


def _options(arguments: dict[str, Any]) -> worker.Options:
    given = arguments | overrides
    count, cache_bytes, verify = (
        _at_least_zero(name, given[name])
        for name in ("default_num_clients", "cache_bytes", "verify")
    )
    limit = operator.index(given["max_concurrent_computation_calls"])
    # By default more threads than cores, since reading also waits for disks.
    threads = max(limit, 0) or min(32, (os.cpu_count() or 1) + 2)
    path, strict = interpreter.find(given["python"]), given["strict"]
    return worker.Options(
        count, threads, path, strict, cache_bytes, verify, given["require_compiled"]
    )


def _at_least_zero(name: str, value: int) -> int:
    if operator.index(value) < 0:
        raise ValueError(f"`{name}` must be at least 0, got {value}.")
    return operator.index(value)


def create_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
    require_compiled: bool = False,
) -> tff.framework.SyncContext:
    """Creates a context that runs each computation on `tff_xla`, in a child process.

    The child starts at once, and ends when the context is dropped.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: If positive, how many clients this process's
            TensorFlow reads or runs at once.
        stream_structs: Has no effect, since a value of any size can be sent.
        python: The Python that has `tff_xla`. By default `$TFF_XLA_PYTHON`, or else
            the one that `install.py` built.
        strict: Whether to raise `NotImplementedError`, instead of warning, if a part
            of a call has to run in this process or on TFF's native runtime, because the
            worker cannot run it. Parts that only open a client's data are exempt.
        cache_bytes: How much client data each of the two processes may keep.
        verify: How many of each computation's first calls also run on TFF's native
            runtime. A difference gives a `RuntimeWarning`.
        require_compiled: Whether to raise `NotImplementedError` if any part of a call,
            other than reading the data, is not compiled. It implies `strict`.

    Returns:
        A context, to install on TFF's context stack.

    Examples:
        >>> at_clients = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> @tff.federated_computation(at_clients)
        ... def total(x):
        ...     return tff.federated_sum(x)
        >>> context = tff_xla_bridge.create_sync_local_cpp_execution_context()
        >>> with tff.framework.get_context_stack().install(context):
        ...     print(total([1, 2, 3]))
        6
    """
    return _SyncContext(_options(locals()))


def create_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
    require_compiled: bool = False,
) -> tff.framework.AsyncContext:
    """Creates a context like the sync one, in which a call gives a coroutine.

    Its one child process runs the calls in turn. A call that is cancelled ends at once.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: If positive, how many clients this process's
            TensorFlow reads or runs at once.
        stream_structs: Has no effect, since a value of any size can be sent.
        python: The Python that has `tff_xla`. By default `$TFF_XLA_PYTHON`, or else
            the one that `install.py` built.
        strict: Whether to raise `NotImplementedError`, instead of warning, if a part
            of a call has to run in this process or on TFF's native runtime, because the
            worker cannot run it. Parts that only open a client's data are exempt.
        cache_bytes: How much client data each of the two processes may keep.
        verify: How many of each computation's first calls also run on TFF's native
            runtime. A difference gives a `RuntimeWarning`.
        require_compiled: Whether to raise `NotImplementedError` if any part of a call,
            other than reading the data, is not compiled. It implies `strict`.

    Returns:
        A context, to install on TFF's context stack. It also works inside TFF's
        mergeable context and `tff.program.NativeFederatedContext`.

    Examples:
        >>> import asyncio
        >>> at_clients = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> @tff.federated_computation(at_clients)
        ... def total(x):
        ...     return tff.federated_sum(x)
        >>> context = tff_xla_bridge.create_async_local_cpp_execution_context()
        >>> with tff.framework.get_context_stack().install(context):
        ...     print(asyncio.run(total([1, 2, 3])))
        6
    """
    return _AsyncContext(_options(locals()))


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
    require_compiled: bool = False,
) -> None:
    """Makes the computations that this thread calls run on `tff_xla`.

    This is the one line that a notebook needs. A `RuntimeWarning` tells a program
    that undoes it, by setting one of native's contexts.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: If positive, how many clients this process's
            TensorFlow reads or runs at once.
        stream_structs: Has no effect, since a value of any size can be sent.
        python: The Python that has `tff_xla`. By default `$TFF_XLA_PYTHON`, or else
            the one that `install.py` built.
        strict: Whether to raise `NotImplementedError`, instead of warning, if a part
            of a call has to run in this process or on TFF's native runtime, because the
            worker cannot run it. Parts that only open a client's data are exempt.
        cache_bytes: How much client data each of the two processes may keep.
        verify: How many of each computation's first calls also run on TFF's native
            runtime. A difference gives a `RuntimeWarning`.
        require_compiled: Whether to raise `NotImplementedError` if any part of a call,
            other than reading the data, is not compiled. It implies `strict`.

    Examples:
        >>> at_clients = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> @tff.federated_computation(at_clients)
        ... def total(x):
        ...     return tff.federated_sum(x)
        >>> tff_xla_bridge.set_sync_local_cpp_execution_context()
        >>> print(total([1, 2, 3]))
        6
    """
    defaults.set_default(_SyncContext(_options(locals())))


def set_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
    *,
    python: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cache_bytes: int = _CACHE_BYTES,
    verify: int = 0,
    require_compiled: bool = False,
) -> None:
    """Makes a new async context the default of this thread, so calls are awaited.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: If positive, how many clients this process's
            TensorFlow reads or runs at once.
        stream_structs: Has no effect, since a value of any size can be sent.
        python: The Python that has `tff_xla`. By default `$TFF_XLA_PYTHON`, or else
            the one that `install.py` built.
        strict: Whether to raise `NotImplementedError`, instead of warning, if a part
            of a call has to run in this process or on TFF's native runtime, because the
            worker cannot run it. Parts that only open a client's data are exempt.
        cache_bytes: How much client data each of the two processes may keep.
        verify: How many of each computation's first calls also run on TFF's native
            runtime. A difference gives a `RuntimeWarning`.
        require_compiled: Whether to raise `NotImplementedError` if any part of a call,
            other than reading the data, is not compiled. It implies `strict`.

    Examples:
        >>> import asyncio
        >>> at_clients = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> @tff.federated_computation(at_clients)
        ... def total(x):
        ...     return tff.federated_sum(x)
        >>> tff_xla_bridge.set_async_local_cpp_execution_context()
        >>> print(asyncio.run(total([1, 2, 3])))
        6
    """
    defaults.set_default(_AsyncContext(_options(locals())))
