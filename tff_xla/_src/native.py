"""The functions of `tff.backends.native`, with their names and parameters."""

from collections.abc import Sequence
from typing import Any

import federated_language as fl

from tff_xla._src.compiler import to_computation
from tff_xla._src.contexts import (
    async_context,
    mergeable_context,
    sync_context,
    thread_settings,
)


def create_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> fl.framework.SyncContext:
    """Returns the sync context. The last two arguments have no effect."""
    return sync_context.create_sync_local_xla_execution_context(default_num_clients)


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Makes the sync context the default. The last two arguments have no effect."""
    sync_context.set_sync_local_xla_execution_context(default_num_clients)


def create_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> fl.framework.AsyncContext:
    """Returns the async context. `stream_structs` has no effect."""
    return async_context.create_async_local_xla_execution_context(
        default_num_clients,
        max_concurrent_computation_calls=max_concurrent_computation_calls,
    )


def set_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Makes the async context the default. `stream_structs` has no effect."""
    async_context.set_async_local_xla_execution_context(
        default_num_clients,
        max_concurrent_computation_calls=max_concurrent_computation_calls,
    )


def create_mergeable_comp_execution_context(
    async_contexts: Sequence[fl.framework.AsyncContext],
    num_subrounds: int | None = None,
) -> fl.framework.SyncContext:
    """Returns a context that runs a cohort in subrounds, by default one per context.

    Each context holds one subround at a time, and results merge in client order.
    """
    return mergeable_context.MergeableContext(async_contexts, num_subrounds)


def set_mergeable_comp_execution_context(
    async_contexts: Sequence[fl.framework.AsyncContext],
    num_subrounds: int | None = None,
) -> None:
    """Makes such a context the default."""
    context = create_mergeable_comp_execution_context(async_contexts, num_subrounds)
    thread_settings.set_default(context)


def transform_to_native_form(
    comp: Any, transform_math_to_tf: bool = False, grappler_config: Any = None
) -> fl.framework.ConcreteComputation:
    """Returns `comp` as one flat block of calls. The other arguments have no effect."""
    plan, signature = to_computation.plan_of(comp), comp.type_signature
    return to_computation.to_computation(plan, signature.parameter, signature.result)


def desugar_and_transform_to_native(comp: Any) -> fl.framework.ConcreteComputation:
    """The same as `transform_to_native_form`, which also desugars the intrinsics."""
    return transform_to_native_form(comp)
