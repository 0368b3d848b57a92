"""The history in a checkpoint: a file with a line of JSON for each round.

Writing it anew each time would cost more with each round. So a checkpoint takes over
the file of the one that is about to be deleted, and adds the rounds since. The two that
are kept never share a file.
"""

import dataclasses
import json
import os
import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import orbax.checkpoint as ocp
from etils import epath

from tff_xla.learning._training import literals
from tff_xla.learning._training.history import Round

FILE = "rounds.jsonl"
_SAME = "as before"  # For a cohort, such as the whole population in each round.


class Mark(NamedTuple):
    """What a file holds."""

    rounds: int = 0
    size: int = 0
    checksum: int = 0


@dataclasses.dataclass
class Addition(ocp.args.CheckpointArgs):
    """The lines to add to the file `source`, or to an empty one."""

    source: epath.Path | None
    lines: bytes
    mark: Mark


class Journal:
    """A run's rounds, and how many of them each of its checkpoints has."""

    def __init__(self, rounds: Sequence[Round]) -> None:
        self._rounds, self._marks = rounds, dict[epath.Path, Mark]()

    def addition(self, folder: epath.Path, deleted: Collection[epath.Path]) -> Addition:
        """Prepares the file of the checkpoint `folder`, which replaces `deleted`."""
        source, start = None, Mark()
        for old in deleted:
            mark, path = self._marks.pop(old, None), old / "history" / FILE
            # In a bucket no file can be added to, and none has a status.
            if mark and os.path.isfile(path):
                status = os.stat(path)
                if (status.st_size, status.st_nlink) == (mark.size, 1):
                    source, start = path, mark
        count = len(self._rounds)
        lines = "".join(map(self._line, range(start.rounds, count))).encode()
        mark = Mark(count, start.size + len(lines), zlib.crc32(lines, start.checksum))
        self._marks[folder] = mark
        return Addition(source, lines, mark)

    def _line(self, index: int) -> str:
        row, cohort, *rest = self._rounds[index]
        ids: Any = _SAME
        if not index or cohort is not self._rounds[index - 1].cohort:
            ids = literals.encoded(cohort)
        return json.dumps([literals.encoded(row), ids, *rest]) + "\n"


def read(folder: epath.Path, mark: Mark) -> list[Round] | None:
    """Returns the rounds in a checkpoint, or `None` if its file is damaged."""
    path = folder / "history" / FILE
    text = path.read_bytes() if path.exists() else b""
    if (len(text), zlib.crc32(text)) != (mark.size, mark.checksum):
        return None
    rounds: list[Round] = []
    for row, ids, *rest in map(json.loads, text.splitlines()):
        cohort = rounds[-1].cohort if ids == _SAME else literals.decoded(ids)
        rounds.append(Round(literals.decoded(row), cohort, *rest))
    return rounds


class Handler(ocp.CheckpointHandler):
    """Puts the file into a checkpoint before Orbax makes that visible."""

    def save(self, directory: epath.Path, args: Addition) -> None:
        if jax.process_index():
            return
        if args.source is None:
            (directory / FILE).write_bytes(args.lines)
            return
        args.source.rename(directory / FILE)
        with open(directory / FILE, "ab") as file:
            file.write(args.lines)

    def restore(self, directory: epath.Path, args: object = None) -> None:
        """`read` does this, since it has the checksum."""


ocp.args.register_with_handler(Handler, for_save=True, for_restore=True)(Addition)
