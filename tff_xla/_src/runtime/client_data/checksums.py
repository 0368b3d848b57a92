"""A hash of the clients' examples that does not depend on how they are held.

Each leaf of an example is hashed as one column, which runs through all the clients.
Checkpoints store the result, so it must stay the same from release to release.
"""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import examples
from tff_xla._src.runtime.client_data.per_client import Joined
from tff_xla._src.values import structures
from tff_xla._src.values.structures import foreign

_CHUNK = 1 << 20  # How many numbers are converted at once.


def of_clients(clients: Iterable[PyTree]) -> str:
    """Returns the hash. An object without numbers or fields counts by its class."""
    columns = collections.defaultdict[str, _Column](_Column)
    for position, client in enumerate(clients):
        for path, rows in _columns(client):
            if count := len(rows):
                columns[path].add(rows)
                columns[path].owners.append((position, count))
    return _digest(columns)


def of_joined(element: PyTree, lengths: np.ndarray) -> str:
    """As `of_clients`, for an element with a `Joined` of all clients at each leaf."""
    columns = collections.defaultdict[str, _Column](_Column)
    (leaves, tree), filled = jax.tree.flatten(element), np.flatnonzero(lengths)
    for path, leaf in zip(_paths(tree), leaves, strict=True):
        columns[path].add_joined(leaf)
        columns[path].owners = np.c_[filled, lengths[filled]]
    return _digest(columns)


def _digest(columns: "dict[str, _Column]") -> str:
    parts = (f"{path!a}{columns[path].digest()}" for path in sorted(columns))
    return hashlib.sha256("".join(parts).encode()).hexdigest()


class _Column:
    """The values of one leaf, their shapes, and the clients that hold them."""

    def __init__(self) -> None:
        self.owners: Any = []  # A client's position, and how many rows it has.
        self._values = hashlib.sha256()
        self._forms: list[list[Any]] = []  # Each dtype and shape, and its run of rows.

    def add(self, rows: Any) -> None:
        """Takes an array or a list of rows."""
        if (array := _as_numbers(rows)) is not None:
            self._add_form((self._add_values(array), *array.shape[1:]), len(array))
            return
        for row in rows:
            if isinstance(row, str | bytes):
                text = row.encode(errors="replace") if isinstance(row, str) else row
                self._values.update(b"%d:%b" % (len(text), text))
            elif (array := _as_numbers(row)) is not None:
                self.add(array[None])
            elif type(row) is list or np.ndim(row):
                self._values.update(b"[%d" % len(row))
                self.add(row)
            else:
                self._add_fields(row)

    def add_joined(self, leaf: Joined) -> None:
        """Takes all the rows at once."""
        dtype, shape = self._add_values(leaf.end_to_end()), leaf[0].shape
        starts = np.flatnonzero(np.r_[True, leaf.sizes[1:] != leaf.sizes[:-1]])
        counts = np.diff(starts, append=len(leaf))
        for size, count in np.c_[leaf.sizes[starts], counts].tolist():
            self._add_form((dtype, *(shape and (size, *shape[1:]))), count)

    def digest(self) -> str:
        owners = hashlib.sha256(np.array(self.owners, "<i8").tobytes())
        return f"{self._values.hexdigest()}{owners.hexdigest()}{self._forms}"

    def _add_fields(self, row: object) -> None:
        leaves, tree = jax.tree.flatten(_as_tree(row), examples.is_list)
        if leaves and leaves[0] is row:
            leaves = [type(row).__name__]
        for path, leaf in zip(_paths(tree), leaves, strict=True):
            self.add([path, leaf])

    def _add_values(self, array: np.ndarray) -> str:
        dtype, name = _stored_as(array.dtype, jax.dtypes.canonicalize_dtype(float))
        step = max(_CHUNK * len(array) // max(array.size, 1), 1)
        with np.errstate(over="ignore"):
            for start in range(0, len(array), step):
                chunk = array[start : start + step].astype(dtype, copy=False)
                self._values.update(chunk.tobytes())
        return name

    def _add_form(self, form: tuple[object, ...], count: int) -> None:
        if not self._forms or self._forms[-1][0] != form:
            self._forms.append([form, 0])
        self._forms[-1][1] += count


@functools.cache
def _stored_as(dtype: np.dtype, widest: np.dtype) -> tuple[np.dtype, str]:
    """Gives one dtype to the 32-bit and 64-bit forms that JAX reads alike."""
    if dtype.kind in "iu" and dtype.itemsize >= 4:
        dtype = np.dtype("<i8")
    elif dtype.kind == "f" and dtype.itemsize == 8:
        dtype = np.dtype(widest)
    return dtype, dtype.name


def _as_numbers(value: object) -> np.ndarray | None:
    try:
        array = foreign.to_numpy(value)
    except (TypeError, ValueError):  # It is ragged.
        return None
    return None if array.dtype.kind in "OSU" or array.dtype.hasobject else array


def _columns(client: PyTree) -> Iterable[tuple[str, Any]]:
    """Lists the path and the rows of each column of a client."""
    if type(client) is list:
        leaves, tree = jax.tree.flatten(
            client, lambda x: examples.is_list(x) and x is not client
        )
        elements = set(jax.tree_util.treedef_children(tree))
        if len(elements) != 1:
            return [("", client)]
        paths = _paths(elements.pop())
        return [(path, leaves[i :: len(paths)]) for i, path in enumerate(paths)]
    leaves, tree = jax.tree.flatten(client, examples.is_list)
    found: list[tuple[str, Any]] = []
    for path, leaf in zip(_paths(tree), leaves, strict=True):
        if foreign.is_pandas(leaf) and leaf.ndim == 2:
            named = enumerate(leaf.items())  # As a matrix, its order counts too.
            found += [(f"{path}/{i}/{name}", x) for i, (name, x) in named]
        else:
            found.append(
                (path, leaf if examples.is_list(leaf) or np.ndim(leaf) else [leaf])
            )
    return found


@functools.lru_cache
def _paths(tree: Any) -> list[str]:
    """Names the leaves by their keys alone, since JAX may print paths otherwise."""
    numbered = tree.unflatten(range(tree.num_leaves))
    return [
        "".join(f"/{_key(entry)}" for entry in path)
        for path, _ in jax.tree.leaves_with_path(numbered)
    ]


def _key(entry: object) -> object:
    return next(getattr(entry, x) for x in ("key", "idx", "name") if hasattr(entry, x))


def _as_tree(value: object) -> PyTree:
    has_fields = dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__")
    return dict(structures.attributes(value)) if has_fields else value
