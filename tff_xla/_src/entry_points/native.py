"""The functions of `tff.backends.native`, with their names and parameters."""

from collections.abc import Sequence

import federated_language as fl

from tff_xla._src.compiler.planning import to_computation
from tff_xla._src.runtime.contexts import (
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
    """Creates the sync context, under the name that TFF gives its own.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: Has no effect, since a call is one program.
        stream_structs: Has no effect, since values are never serialised.

    Returns:
        The same context as `tff_xla.create_sync_local_xla_execution_context`.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> context = tff_xla.native.create_sync_local_cpp_execution_context()
        >>> with fl.framework.get_context_stack().install(context):
        ...     print(total([1, 2, 3]))
        6
    """
    return sync_context.create_sync_local_xla_execution_context(default_num_clients)


def set_sync_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Makes a new sync context the default, under the name that TFF uses for this.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: Has no effect, since a call is one program.
        stream_structs: Has no effect, since values are never serialised.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> tff_xla.native.set_sync_local_cpp_execution_context()
        >>> print(total([1, 2, 3]))
        6
    """
    sync_context.set_sync_local_xla_execution_context(default_num_clients)


def create_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> fl.framework.AsyncContext:
    """Creates the async context, under the name that TFF gives its own.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: How many calls may overlap. Below 1, it is
            Python's default number of threads.
        stream_structs: Has no effect, since values are never serialised.

    Returns:
        The same context as `tff_xla.create_async_local_xla_execution_context`, in
        which calling a computation gives a coroutine.

    Examples:
        >>> import asyncio
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> context = tff_xla.native.create_async_local_cpp_execution_context()
        >>> with fl.framework.get_context_stack().install(context):
        ...     print(asyncio.run(total([1, 2, 3])))
        6
    """
    return async_context.create_async_local_xla_execution_context(
        default_num_clients,
        max_concurrent_computation_calls=max_concurrent_computation_calls,
    )


def set_async_local_cpp_execution_context(
    default_num_clients: int = 0,
    max_concurrent_computation_calls: int = -1,
    stream_structs: bool = False,
) -> None:
    """Makes a new async context the default, under the name that TFF uses for this.

    Args:
        default_num_clients: The number of clients of a call whose argument has none.
        max_concurrent_computation_calls: How many calls may overlap. Below 1, it is
            Python's default number of threads.
        stream_structs: Has no effect, since values are never serialised.

    Examples:
        >>> import asyncio
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> tff_xla.native.set_async_local_cpp_execution_context()
        >>> print(asyncio.run(total([1, 2, 3])))
        6
    """
    async_context.set_async_local_xla_execution_context(
        default_num_clients,
        max_concurrent_computation_calls=max_concurrent_computation_calls,
    )


def create_mergeable_comp_execution_context(
    async_contexts: Sequence[fl.framework.AsyncContext],
    num_subrounds: int | None = None,
) -> fl.framework.SyncContext:
    """Creates a context that runs a large cohort in parts, called subrounds.

    Each subround aggregates its own clients, and these partial results are merged in
    the order of the clients. So only a part of the cohort is on the devices at a time.

    Args:
        async_contexts: The contexts that run the subrounds, each one at a time.
        num_subrounds: Into how many parts a cohort is split. By default, one for each
            context.

    Returns:
        A sync context.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> one = tff_xla.native.create_async_local_cpp_execution_context()
        >>> context = tff_xla.native.create_mergeable_comp_execution_context([one], 2)
        >>> with fl.framework.get_context_stack().install(context):
        ...     print(total([1, 2, 3, 4]))
        10
    """
    return mergeable_context.MergeableContext(async_contexts, num_subrounds)


def set_mergeable_comp_execution_context(
    async_contexts: Sequence[fl.framework.AsyncContext],
    num_subrounds: int | None = None,
) -> None:
    """Makes a context of `create_mergeable_comp_execution_context` the default.

    Args:
        async_contexts: The contexts that run the subrounds, each one at a time.
        num_subrounds: Into how many parts a cohort is split. By default, one for each
            context.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> one = tff_xla.native.create_async_local_cpp_execution_context()
        >>> tff_xla.native.set_mergeable_comp_execution_context([one], num_subrounds=2)
        >>> print(total([1, 2, 3, 4]))
        10
    """
    context = create_mergeable_comp_execution_context(async_contexts, num_subrounds)
    thread_settings.set_default(context)


def transform_to_native_form(
    comp: fl.framework.ConcreteComputation,
    transform_math_to_tf: bool = False,
    grappler_config: object = None,
) -> fl.framework.ConcreteComputation:
    """Rewrites a computation as one flat block of calls, with no nested functions.

    The contexts do not need this. It is for programs that inspect or save the result.

    Args:
        comp: The computation to rewrite.
        transform_math_to_tf: Has no effect.
        grappler_config: Has no effect, since XLA does the optimising.

    Returns:
        A computation with the same type and the same results.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> flat = tff_xla.native.transform_to_native_form(total)
        >>> print(flat.type_signature)
        ({int32}@CLIENTS -> int32@SERVER)
    """
    plan, signature = to_computation.plan_of(comp), comp.type_signature
    return to_computation.to_computation(plan, signature.parameter, signature.result)


def desugar_and_transform_to_native(
    comp: fl.framework.ConcreteComputation,
) -> fl.framework.ConcreteComputation:
    """Does the same as `transform_to_native_form`, which desugars the intrinsics too.

    Args:
        comp: The computation to rewrite.

    Returns:
        A computation with the same type and the same results.

    Examples:
        >>> at_clients = fl.FederatedType(np.int32, fl.CLIENTS)
        >>> total = fl.federated_computation(lambda x: fl.federated_sum(x), at_clients)
        >>> flat = tff_xla.native.desugar_and_transform_to_native(total)
        >>> print(flat.type_signature)
        ({int32}@CLIENTS -> int32@SERVER)
    """
    return transform_to_native_form(comp)
