"""Copies the arrays of many clients end to end, into one buffer for each leaf."""

import array
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import host_copies
from tff_xla._src.runtime.client_data.per_client import CHUNK_BYTES, Joined
from tff_xla._src.values import structures
from tff_xla._src.values.sequences import columns

# The arguments of `store.Arrays`, after the ids.
Regular = tuple[Callable[..., PyTree], list[Joined], np.ndarray, str, frozenset[int]]
# What the clients must share: their form, as in `store.Arrays`, their structure, and
# for each leaf its dtype, its rank and its shape after the first axis.
_Kind = tuple[str, Any, list[Any]]


def join(clients: Iterable[PyTree]) -> tuple[Regular, list[PyTree]]:
    """Joins clients until one is unlike the first. Lists copies of that and the rest.

    Each is appended before the next is read, so a generator's data are held only once.
    """
    clients, rest, empty_lists = iter(clients), [], set()
    kind: _Kind = "elements", None, []
    # For each leaf, its arrays' bytes and first sizes. An `array` grows in place.
    buffers: list[tuple[array.array[int], array.array[int]]] = []
    lengths = array.array("i")
    for client in clients:
        # `take` makes NumPy arrays of other libraries' arrays, and lists of iterables.
        found = _taken_apart(client) or _taken_apart(client := host_copies.take(client))
        if type(client) is list and not client:
            empty_lists.add(len(lengths))
            lengths.append(0)
            continue
        if found and not buffers:
            kind = found[0]
            buffers = [(array.array("B"), array.array("i")) for _ in found[1]]
        if not found or found[0] != kind:
            rest = [host_copies.take(client) if found else client]
            rest += map(host_copies.take, clients)
            break
        _, parts, length = found
        for part, (buffer, sizes) in zip(parts, buffers, strict=True):
            buffer.frombytes(_bytes(part))
            sizes.extend([len(x) if x.ndim else 1 for x in part])
        lengths.append(length)
    form, structure, leaves = kind
    joined = [_finished(form, *x, *y) for x, y in zip(buffers, leaves, strict=True)]
    build = functools.partial(_built, structure)
    regular = build, joined, np.array(lengths, np.int32), form, frozenset(empty_lists)
    return regular, rest


def gather(
    given: Sequence[Any], rows: Sequence[np.ndarray]
) -> tuple[list[Joined], np.ndarray]:
    """Joins each client's `rows` of each given column. Also returns their lengths."""
    order, joined = np.concatenate([np.zeros(0, np.intp), *rows]), []
    for column in given:
        # A JAX array would give its last row for a position that is out of range.
        if (odd := (order >= column.shape[0]) | (order < -column.shape[0])).any():
            raise IndexError(
                f"A client has the row {order[odd][0]}, but the columns have only "
                f"{column.shape[0]} rows."
            )
        copy = columns.aligned_empty([len(order), *column.shape[1:]], column.dtype)
        step = max(CHUNK_BYTES // max(copy[:1].nbytes, 1), 1)
        for start in range(0, len(order), step):
            copy[start : start + step] = column[order[start : start + step]]
        joined.append(Joined.of_rows(copy))
    return joined, np.fromiter(map(len, rows), np.int32, len(rows))


def _taken_apart(client: PyTree) -> tuple[_Kind, list[list[Any]], int] | None:
    """Returns a regular client's kind, the arrays of each leaf, and its length."""
    leaves: list[Any] = []
    structure: Any
    try:
        if type(client) is list:
            leaves, tree = jax.tree.flatten(client)
            [structure] = set(jax.tree_util.treedef_children(tree))
            form, length, count = "elements", len(client), structure.num_leaves
        else:
            structure = _outline(client, leaves)
            [length] = set(map(len, leaves))
            form, count = "columns", len(leaves)
        if not leaves or not all(map(_is_numeric, leaves)):
            return None
        parts, kinds = [leaves[i::count] for i in range(count)], []
        for part in parts:
            [kind] = {(x.dtype, x.ndim, x.shape[1:]) for x in part}
            kinds.append(kind)
    except (TypeError, ValueError):  # Not one structure, length or kind, but several.
        return None
    return (form, structure, kinds), parts, length


def _is_numeric(x: Any) -> bool:
    is_array = type(x) is np.ndarray or isinstance(x, np.generic)
    return is_array and x.dtype.kind not in "OSUT" and x.dtype.names is None


def _outline(value: Any, leaves: list[Any]) -> Any:
    """Flattens dicts and tuples of arrays. Unlike JAX, it keeps the order of keys."""
    kind = type(value)
    if kind is np.ndarray:
        return leaves.append(value)
    if kind in structures.DICTS:
        return kind, tuple(value), [_outline(x, leaves) for x in value.values()]
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return kind, None, [_outline(x, leaves) for x in value]
    raise TypeError(kind)


def _built(structure: Any, leaves: Iterable[Any]) -> PyTree:
    """Puts leaves together, as a treedef or an `_outline` says."""
    if hasattr(structure, "unflatten"):
        return structure.unflatten(leaves)
    rest: Iterator[Any] = iter(leaves)
    if structure is None:
        return next(rest)
    kind, keys, inner = structure
    children = [_built(child, rest) for child in inner]
    if keys is None:
        return getattr(kind, "_make", kind)(children)
    return kind(zip(keys, children, strict=True))


def _bytes(arrays: list[Any]) -> Any:
    if len(arrays) == 1:  # It may be large, so it is not copied on the way.
        return arrays[0].ravel().view(np.uint8)
    return b"".join([x.tobytes() for x in arrays])


def _finished(
    form: str,
    buffer: Any,
    listed: Sequence[int],
    dtype: np.dtype,
    rank: int,
    inner: tuple[int, ...],
) -> Joined:
    """Takes over a buffer, and aligns it in place so that CPU devices need no copy."""
    sizes = np.array(listed, np.int32)
    used, count = len(buffer), int(sizes.sum())
    if form == "elements" and np.ptp(sizes):
        count += columns.bucket(int(sizes.max()))  # The spare rows of a `Joined`.
    size = count * math.prod(inner) * dtype.itemsize
    buffer.frombytes(bytes(size - used + columns.ALIGNMENT))
    raw = np.frombuffer(buffer, np.uint8)
    start = -raw.ctypes.data % columns.ALIGNMENT
    memoryview(buffer)[start : start + used] = memoryview(buffer)[:used]
    rows = raw[start : start + size].view(dtype).reshape(count, *inner)
    return Joined(rows, sizes, rank) if form == "elements" else Joined.of_rows(rows)
