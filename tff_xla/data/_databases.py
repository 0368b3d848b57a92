"""Reads the SQLite files of `tff.simulation.datasets`."""

import contextlib
import itertools
import os
import pathlib
import sqlite3
from collections.abc import Callable, Iterator

import jax
import numpy as np

from tff_xla import Population
from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import examples
from tff_xla.data import _examples, _randomness, _row_labels

Preprocess = Callable[[dict[str, np.ndarray]], PyTree]

_MAGIC = b"SQLite format 3\0"
_RECORDS = (
    "SELECT client_id, serialized_example_proto FROM examples WHERE split_name = ?"
)


def from_tff(
    path: str | os.PathLike[str],
    split: str,
    *,
    preprocess: Preprocess | None = None,
    lazy: bool | None = None,
) -> Population:
    """Reads a database of TFF's, as its `SqlClientData` does, without TensorFlow.

    Args:
        path: A file such as `emnist_all.sqlite` or `stackoverflow.sqlite`, which TFF
            keeps in `~/.tff`.
        split: Its name, such as `"train"` or `"digits_only_test"`.
        preprocess: Takes a dict of one client's columns, and returns the columns to
            keep: an array, or a tuple or a dict of them. Text is `bytes`, which has to
            be made numbers here before it can be trained on. It must not be random.
        lazy: Whether a client is read only when it runs. By default it is, if the file
            or its arrays would take over a quarter of the machine's memory.

    Returns:
        A `tff_xla.Population` with sorted ids. Unless `preprocess` changes them, its
        examples are dicts with the names, shapes and dtypes that TFF gives.

    Examples:
        For Stack Overflow, with a function `tokenise` of your own:

        >>> def sentences(posts):
        ...     return data.pad(map(tokenise, posts["tokens"]), length=20)
        >>> data.from_tff("missing.sqlite", "train", preprocess=sentences)
        Traceback (most recent call last):
        FileNotFoundError: ...
    """
    file = pathlib.Path(path).expanduser().absolute()
    with opened(file) as database:
        query = "SELECT DISTINCT client_id FROM client_metadata WHERE split_name = ?"
        ids = sorted(client for (client,) in database.execute(query, [split]))
        if not ids:
            names = database.execute("SELECT DISTINCT split_name FROM client_metadata")
            raise ValueError(
                f"{file} has no split {split!r}, only {sorted(x for (x,) in names)}."
            )
        query = "SELECT TOTAL(num_examples) FROM client_metadata WHERE split_name = ?"
        [(count,)] = database.execute(query, [split])

    def parsed(client: object, records: list[bytes]) -> dict[str, np.ndarray]:
        try:
            return _examples.columns(records)
        except ValueError as error:
            raise ValueError(f"For the client {client!r} of {file}, {error}.") from None

    def columns(client: object, records: list[bytes]) -> PyTree:
        return (preprocess or dict)(parsed(client, records))

    def records_of(client: object) -> list[bytes]:
        with opened(file) as database:
            rows = database.execute(
                f"{_RECORDS} AND client_id = ? ORDER BY rowid", [split, client]
            )
            return [record for _, record in rows]

    def load(client: object) -> PyTree:
        records = records_of(client)
        return _as_client(columns(client, records)) if records else []

    size = file.stat().st_size
    if first := records_of(ids[0]):
        if preprocess:
            _randomness.require_fixed("preprocess", lambda: columns(ids[0], first))
        # A pixel of CelebA is one or two bytes in the file, and eight in an array.
        example = sum(x.nbytes for x in parsed(ids[0], first[:1]).values())
        size = max(size, example * count)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if size > memory / 4 if lazy is None else lazy:
        return Population.from_function(load, ids)
    members: dict[object, PyTree] = dict.fromkeys(ids, ())
    with opened(file) as database:
        rows = database.execute(f"{_RECORDS} ORDER BY client_id, rowid", [split])
        for client, own in itertools.groupby(rows, lambda row: row[0]):
            if client in members:
                members[client] = columns(client, [record for _, record in own])
    forms = {
        tuple(
            (x.dtype, x.shape[1:])
            for x in map(np.asarray, jax.tree.leaves(m, examples.is_list))
        )
        for m in members.values()
    } - {()}
    if len(forms) == 1 and all(dtype.kind in "biuf" for dtype, _ in forms.pop()):
        return _of_columns(jax.tree.map(np.asarray, members, is_leaf=examples.is_list))
    return Population({client: _as_client(x) for client, x in members.items()})


def _of_columns(members: dict[object, PyTree]) -> Population:
    """Joins clients whose columns are alike. One without examples may be `()`."""
    counts = {client: examples.count(x) for client, x in members.items()}
    filled = [x for client, x in members.items() if counts[client]] or members.values()
    columns = jax.tree.map(lambda *parts: np.concatenate(parts), *filled)
    return Population.from_columns(columns, _row_labels.consecutive(counts))


def _as_client(columns: PyTree) -> PyTree:
    """A tuple would be taken for a list of elements, so its rows are listed."""
    if not isinstance(columns, tuple):
        return columns
    leaves, tree = jax.tree.flatten(columns, examples.is_list)
    return [jax.tree.unflatten(tree, row) for row in zip(*leaves, strict=True)]


@contextlib.contextmanager
def opened(file: pathlib.Path) -> Iterator[sqlite3.Connection]:
    """Opens a database for reading, and explains any failure within the block."""
    with file.open("rb") as stream:
        header = stream.read(100)
    if not header.startswith(_MAGIC):
        hint = " Decompress it first." if file.suffix in (".lzma", ".xz") else ""
        raise ValueError(
            f"{file} is {'not an SQLite database' if header else 'empty'}.{hint}"
        )
    page, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
    if len(header) < 100 or file.stat().st_size < (page if page > 1 else 65536) * pages:
        raise ValueError(f"{file} is cut short. Delete it, and get it again.")
    try:
        with contextlib.closing(
            sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)
        ) as database:
            yield database
    except sqlite3.DatabaseError as error:
        raise ValueError(
            f"{file} is damaged, or is not one of TFF's data sets: {error}."
        ) from None
