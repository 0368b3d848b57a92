"""Where checkpoints are, and which of the folders there are ours.

Orbax deletes folders by their names alone, and a user's own `round_3` may be among
them. So a folder is checked first, against the names of all that Orbax writes.
"""

import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from etils import epath

Directory = str | os.PathLike[str]

PREFIX = "round"
_UNFINISHED = ".orbax-checkpoint-tmp"
_MARKS = ("manifest/metadata", "arrays/_METADATA", "arrays/manifest.ocdbt")
# All that Orbax writes for a checkpoint of ours, folders included.
_WRITTEN = re.compile(
    r"""
    _CHECKPOINT_METADATA
    | ((manifest|arrays|history)/)? commit_success\.txt
    | manifest (/metadata)?
    | history (/rounds\.jsonl)?
    | arrays (/_METADATA | /_sharding | /array_metadatas (/process_\d+)?)?
    | arrays (/ocdbt\.process_\d+)? (/manifest\.ocdbt | /d (/[0-9a-f]{32})?)?
    """,
    re.VERBOSE,
)


def resolve(directory: Directory) -> "epath.Path":
    """Returns an absolute path, or one in a bucket."""
    from etils import epath

    text = os.fspath(directory)
    # `pathlib` makes one slash of the two.
    if not (url := re.match(r"([A-Za-z][\w+.-]+):/+(.*)", text)):
        return epath.Path(os.path.abspath(os.path.expanduser(text)))
    if url[1] != "gs":
        raise ValueError(
            f"Orbax cannot keep checkpoints at {text}: it has no `{url[1]}://`. Use a "
            "local directory or `gs://`, or mount that storage."
        )
    return epath.Path(f"gs://{url[2]}")


def of_round(directory: "epath.Path", number: int) -> "epath.Path":
    """Returns the folder of that round's checkpoint."""
    return directory / f"{PREFIX}_{number}"


def is_checkpoint(folder: "epath.Path") -> bool:
    """Tells a checkpoint, even a damaged one, from a folder with a name like one."""
    return any((folder / mark).exists() for mark in _MARKS)


def foreign(folder: "epath.Path") -> "epath.Path | None":
    """Returns something in a checkpoint's folder that we did not write, if any."""
    if os.path.islink(folder) or not folder.is_dir():
        return folder
    for name, path in _walk(folder):
        name = name.replace(_UNFINISHED, "").removesuffix(".__lock")
        if os.path.islink(path) or not _WRITTEN.fullmatch(name):
            return path
    return None


def require_free(folder: "epath.Path") -> None:
    """Orbax clears what looks like an interrupted write, so that must be all ours."""
    for path in folder, folder.parent / (folder.name + _UNFINISHED):
        if (os.path.lexists(path) or path.exists()) and (found := foreign(path)):
            raise FileExistsError(
                f"{found} is in the way of a checkpoint, and is no part of one. Move "
                "it, or use another directory."
            )


def _walk(folder: "epath.Path", prefix: str = "") -> Iterator[tuple[str, "epath.Path"]]:
    for path in folder.iterdir():
        yield prefix + path.name, path
        if path.is_dir():
            yield from _walk(path, f"{prefix}{path.name}/")
