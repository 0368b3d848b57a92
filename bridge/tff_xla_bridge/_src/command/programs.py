"""Runs a script or a module in this process, as the command `python` would.

`runpy`'s public functions would not do: they put the former `__main__` back while the
program's threads and exit handlers still run, and may pickle its classes.
"""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader


def run(command_line: list[str], is_module: bool) -> None:
    """Runs the program that the first word names, with the rest as its arguments."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv[:] = command_line
    name = command_line[0]
    # CPython calls this for `-m`, and for a folder or a zip file.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    try:
        if is_module:
            sys.argv[0] = "-m"  # While its packages are imported.
            run_module(name)
        elif pkgutil.get_importer(name):
            _search_first(os.path.abspath(name))
            run_module("__main__", alter_argv=False)
        else:
            _run_script(os.path.abspath(name), main)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _run_script(path: str, main: types.ModuleType) -> None:
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        print(f"Cannot open the script {path}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)
    if not _has_safe_path():
        _search_first(os.path.dirname(os.path.realpath(path)))
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(source, path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    """Replaces the working directory, which `python -m` has put first."""
    sys.path[: int(not _has_safe_path())] = [folder]


def _has_safe_path() -> bool:
    return bool(sys.flags.isolated or getattr(sys.flags, "safe_path", False))  # 3.11.
