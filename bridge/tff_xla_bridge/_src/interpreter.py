"""Finds the Python that runs the worker."""

from __future__ import annotations

import os
import pathlib
import shlex
import shutil
import sys

_VARIABLE = "TFF_XLA_PYTHON"
# What `install.py` builds. It is inside TFF's environment, and so goes with that.
HOME = os.path.join(sys.prefix, "tff_xla_worker")
INSTALLED = os.path.join(HOME, "bin", "python")


def find(python: str | os.PathLike[str] | None) -> str:
    """Returns the worker's Python: the argument, the variable, or the installed one."""
    name = os.fspath(python or os.environ.get(_VARIABLE, ""))
    if not name and not os.path.isdir(HOME):
        raise RuntimeError(f"The worker has no Python yet. {how_to_make()}")
    name = name or INSTALLED
    path = shutil.which(os.path.expanduser(name))
    if path is None:
        raise FileNotFoundError(
            f"The worker's Python, {name!r}, is not an executable. {how_to_make()}"
        )
    return os.path.abspath(path)  # Not resolved: the link is what makes it a venv's.


def how_to_make() -> str:
    """Returns the command that makes a Python for the worker."""
    script = pathlib.Path(__file__).resolve().parents[2] / "install.py"
    known = script.with_name("overrides.txt").exists()
    command = shlex.join(
        [sys.executable, str(script) if known else "bridge/install.py"]
    )
    where = "" if known else ", in your clone of the tff_xla repository"
    return (
        "TFF 0.87 cannot share a process with a current JAX, so tff_xla needs an "
        f"environment of its own. This builds it{where}:\n\n    {command}\n\n"
        f"It is used unless `${_VARIABLE}` or the option `python` names another Python."
    )


def environment() -> dict[str, str]:
    """Returns this process's variables, without those that lead to TFF's packages."""
    variables = dict(os.environ)
    variables.pop("PYTHONHOME", None)
    variables["PYTHONPATH"] = os.pathsep.join(
        folder
        for folder in variables.get("PYTHONPATH", "").split(os.pathsep)
        if folder and not any(os.path.isdir(f"{folder}/{p}") for p in ("numpy", "jax"))
    )
    # A script's `random.py` in the working directory must not shadow Python's.
    variables["PYTHONSAFEPATH"] = variables["PYTHONUNBUFFERED"] = "1"
    # TensorFlow, and the workers of other contexts, may use the same GPU.
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return variables
