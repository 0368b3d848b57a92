"""Waits for the program to import TFF.

The bridge must not do that first: a script may set `CUDA_VISIBLE_DEVICES` or
`TF_CPP_MIN_LOG_LEVEL` above its imports, and TensorFlow reads those only once.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec

_TFF = "tensorflow_federated"


def after_tff(action: Callable[[], None]) -> None:
    """Calls `action` once TFF is imported, and before the importer goes on."""
    if _TFF in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Finder(action))


class _Finder:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None,
        target: types.ModuleType | None = None,
    ) -> ModuleSpec | None:
        if name != _TFF:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (x.find_spec(name, path) for x in others if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: types.ModuleType) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
