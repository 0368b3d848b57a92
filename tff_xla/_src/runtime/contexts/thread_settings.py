"""Carries what is per thread, JAX's settings and `fl`'s context, to other threads."""

import contextlib
import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, ParamSpec, TypeVar

import federated_language as fl
import jax

P = ParamSpec("P")
T = TypeVar("T")
_SETTINGS = (
    jax.debug_infs,
    jax.debug_nans,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)


def with_current_settings(fn: Callable[P, T]) -> Callable[P, T]:
    """Returns `fn`, to run anywhere under the settings that change a call's result."""
    values: list[Any] = [(setting, setting.value) for setting in _SETTINGS]
    values.append((jax.disable_jit, jax.config.jax_disable_jit))  # type: ignore[attr-defined]

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with contextlib.ExitStack() as stack:
            for setting, value in values:
                stack.enter_context(setting(value))
            return fn(*args, **kwargs)

    return run


def set_default(context: fl.framework.SyncContext | fl.framework.AsyncContext) -> None:
    """Sets this thread's context. The main thread's also serves threads without one."""
    fl.framework.set_default_context(context)
    if threading.current_thread() is threading.main_thread():
        # `fl` starts all threads with one placeholder, and has no way to replace it.
        with futures.ThreadPoolExecutor(1) as fresh:
            stack = fl.framework.get_context_stack()
            fresh.submit(lambda: stack.current).result().invoke = context.invoke
