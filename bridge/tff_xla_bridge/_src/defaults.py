"""Sets a thread's default context, and tells a program that then undoes that."""

from __future__ import annotations

import tensorflow_federated as tff

from tff_xla_bridge._src import calls

_UNDONE = (
    "This sets a context of TFF's native runtime, so from here on nothing runs on "
    "tff_xla. Take the context from `tff_xla_bridge` instead. Or run the program with "
    "`python -m tff_xla_bridge`, which replaces those of `tff.backends`."
)


def set_default(context: object) -> None:
    """Makes one of our contexts the default of this thread."""
    stack = tff.framework.get_context_stack()
    stack.set_default_context(context)
    # Each of TFF's setters ends here. The stack's attributes are this thread's alone.
    stack.set_default_context = _set_and_tell


def _set_and_tell(context: object) -> None:
    stack = tff.framework.get_context_stack()
    type(stack).set_default_context(stack, context)
    if _is_native(context):
        del stack.set_default_context
        calls.show([RuntimeWarning(_UNDONE)])


def _is_native(context: object) -> bool:
    """Looks inside TFF's two wrappers, which have no public way to their contexts."""
    framework = tff.framework
    if isinstance(context, tff.program.NativeFederatedContext):
        return _is_native(context._context)
    if isinstance(context, framework.MergeableCompExecutionContext):
        return any(map(_is_native, context._async_execution_contexts))
    kinds = framework.SyncExecutionContext, framework.AsyncExecutionContext
    return isinstance(context, kinds)
