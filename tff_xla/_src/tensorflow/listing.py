"""Keeps the documentation's table of ops equal to the registry."""

import pathlib
import sys

from tff_xla._src.tensorflow import ops

COMMAND = "python -m tff_xla._src.tensorflow.listing docs/ops.md"
_MARKER = f"<!-- The rest is written by `{COMMAND}`. -->"


def updated(page: str) -> str:
    """Returns the page with a current table after its marker."""
    rows = [
        f"| {family.replace('_', ' ')} | {', '.join(names)} |\n"
        for family, names in ops.supported().items()
    ]
    prose = page.partition(_MARKER)[0]
    return f"{prose}{_MARKER}\n\n| Family | Ops |\n| --- | --- |\n{''.join(rows)}"


if __name__ == "__main__":
    path = pathlib.Path(sys.argv[1])
    path.write_text(updated(path.read_text()))
