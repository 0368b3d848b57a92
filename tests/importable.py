"""Tells what another environment can import."""

import os
import subprocess

_SCRIPT = """
import contextlib, importlib, importlib.metadata, sys
for name in sys.argv[1:] or importlib.metadata.packages_distributions():
    with contextlib.suppress(Exception):
        with contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(name)
        print(name)
"""


def modules(environment, names=()):
    """Returns those of `names` that import, by default of all top-level modules."""
    command = environment / "bin/python", "-I", "-c", _SCRIPT, *sorted(names)
    variables = os.environ | {"KERAS_BACKEND": "jax"}
    return set(subprocess.check_output(command, env=variables, text=True).split())
