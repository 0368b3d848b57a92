"""Writes the table of a front end's ops at the end of a page of the manual."""

import pathlib
import sys
from collections.abc import Callable, Mapping, Sequence

_MARKER = "<!-- The rest is written by `make ops-table`. -->"


def with_table(page: str, heading: str, groups: Mapping[str, Sequence[str]]) -> str:
    """Returns the page with a row for each group after its marker."""
    rows = "".join(f"| {key} | {', '.join(ops)} |\n" for key, ops in groups.items())
    prose = page.partition(_MARKER)[0]
    return f"{prose}{_MARKER}\n\n| {heading} | Ops |\n| --- | --- |\n{rows}"


def main(updated: Callable[[str], str]) -> None:
    """Rewrites the page that the command line names."""
    path = pathlib.Path(sys.argv[1])
    path.write_text(updated(path.read_text()))
