"""The notebooks install and run on the packages of Colab's image, with no restart."""

import os
import pathlib
import subprocess
import sys
import zipfile

import nbformat
import pytest

from tests.notebooks import test_notebooks
from tests.notebooks.test_notebooks import NAMES, ROOT

# From `googlecolab/backend-info` of 2026-08-19.
COLAB = """jax==0.7.2 jaxlib==0.7.2 flax==0.11.2 optax==0.2.8 numpy==2.1.3 scipy==1.16.3
    pandas==2.2.3 protobuf==5.29.6 orbax-checkpoint==0.12.4 absl-py==1.4.0
    matplotlib==3.10.0 scikit-learn==1.6.1 pip ipykernel nbclient"""
IMPORTED = "import matplotlib, numpy, pandas"  # Colab's kernel has them at its start.
UNCHANGED = """
for module in matplotlib, numpy, pandas:
    assert importlib.metadata.version(module.__name__) == module.__version__, module
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A folder with the environment, and an archive such as a user would upload."""
    home = tmp_path_factory.mktemp("colab")
    uv, python = (
        pathlib.Path(sys.executable).with_name("uv"),
        os.environ.get("COLAB_PYTHON", "python3.13"),
    )
    subprocess.run([uv, "venv", "-q", "--python", python, home / "env"], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--python", home / "env", *COLAB.split()],
        check=True,
    )
    listed = subprocess.check_output(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True
    )
    with zipfile.ZipFile(home / "tff_xla.zip", "w") as archive:
        for name in listed.split("\0"):
            if (ROOT / name).is_file():
                archive.write(ROOT / name, name)
    return home


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(x, marks=pytest.mark.slow) for x in NAMES[1:])]
)
def test_it_runs_on_colabs_packages(home, name):
    notebook = test_notebooks.read(name)
    first = notebook.cells[0]
    first.source = first.source.replace('SOURCE = ""', 'SOURCE = "tff_xla.zip"')
    notebook.cells.insert(0, nbformat.v4.new_code_cell(IMPORTED))
    notebook.cells.append(nbformat.v4.new_code_cell(UNCHANGED))
    nbformat.write(notebook, path := home / f"{name}.ipynb")
    variables = {k: x for k, x in os.environ.items() if k != "PYTHONPATH"}
    variables["PATH"] = f"{home / 'env/bin'}{os.pathsep}{os.environ['PATH']}"
    command = home / "env/bin/jupyter-execute", "--inplace", "--timeout=900", path
    subprocess.run(command, cwd=home, env=variables, check=True)
    test_notebooks.check(name, nbformat.read(path, as_version=4))
