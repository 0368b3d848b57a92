"""Makes TFF's functions for local contexts give ours."""

from __future__ import annotations

import subprocess
import types
from typing import Any

import tensorflow_federated as tff
from tensorflow_federated.python.core.backends import native, test
from tensorflow_federated.python.core.impl.executor_stacks import executor_factory

from tff_xla_bridge._src import contexts

# Runs its arguments, and kills them at the end of its input.
_UNTIL_END_OF_INPUT = 'exec 3<&0; (read _ <&3; kill -9 $$) >&- 2>&- & exec "$@"'


def replace_contexts(flags: dict[str, Any]) -> None:
    """Must follow TFF's import at once, before a program can hold the originals."""
    contexts.overrides.update(flags)
    for mode in ("sync", "async"):
        for verb in ("create", "set"):
            ours = getattr(contexts, f"{verb}_{mode}_local_cpp_execution_context")
            # The test backend is native with secure sums, which the worker has too.
            for package, kind in ((native, "local"), (test, "test")):
                for module in (package, package.execution_contexts):
                    setattr(module, f"{verb}_{mode}_{kind}_cpp_execution_context", ours)
    executor_factory.subprocess = types.SimpleNamespace(Popen=_TiedProcess)
    tff.backends.native.set_sync_local_cpp_execution_context()


class _TiedProcess(subprocess.Popen):
    """Native's worker, for fallbacks and `verify`. It would outlive a `kill -9`."""

    def __init__(self, args: list[str], **options: Any) -> None:
        command = ["/bin/sh", "-c", _UNTIL_END_OF_INPUT, "sh", *args]
        super().__init__(command, stdin=subprocess.PIPE, **options)
