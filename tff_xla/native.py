"""The nine functions of `tff.backends.native`, with the same names and parameters.

A program that was written for TFF's native runtime can call these in their place.
"""

from tff_xla._src.compiler.planning.mergeable_form import compile_to_mergeable_comp_form
from tff_xla._src.entry_points.native import (
    create_async_local_cpp_execution_context,
    create_mergeable_comp_execution_context,
    create_sync_local_cpp_execution_context,
    desugar_and_transform_to_native,
    set_async_local_cpp_execution_context,
    set_mergeable_comp_execution_context,
    set_sync_local_cpp_execution_context,
    transform_to_native_form,
)

__all__ = [
    "compile_to_mergeable_comp_form",
    "create_async_local_cpp_execution_context",
    "create_mergeable_comp_execution_context",
    "create_sync_local_cpp_execution_context",
    "desugar_and_transform_to_native",
    "set_async_local_cpp_execution_context",
    "set_mergeable_comp_execution_context",
    "set_sync_local_cpp_execution_context",
    "transform_to_native_form",
]
