"""Rewrites the table of ops in `docs/ops.md` from the rules: `make ops-table`."""

import pathlib
import sys

from tff_xla._src.frontends.tensorflow import ops

COMMAND = "make ops-table"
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
