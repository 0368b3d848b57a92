"""Runs the notebooks, or those that are named, and saves them with their outputs."""

import pathlib
import sys
import tempfile

import nbclient
import nbformat


def renew(path: pathlib.Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(
            notebook, cwd=folder, record_timing=False, coalesce_streams=True
        )
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Progress bars and logs say nothing to a reader.
            cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(pathlib.Path(__file__).parent.glob("*.ipynb")):
        renew(pathlib.Path(name))
