"""How a population keeps its data: in one buffer for each array of an element."""

import array
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import bulk_convert, rounding
from tff_xla._src.runtime.client_data.per_client import HostData, Joined
from tff_xla._src.values import structures
from tff_xla._src.values.structures import foreign

_CHUNK_BYTES = 1 << 22


def store(members: Iterable[PyTree]) -> "Compact | list[PyTree]":
    """Keeps clients compactly if each is a list of alike elements, else as they are."""
    members, builder = iter(members), _Builder()
    for member in members:
        if not builder.add(member):
            return [*builder.finish().members(), member, *members]
    return builder.finish()


@dataclasses.dataclass(frozen=True, eq=False)
class Compact:
    """Clients whose elements have one structure, with one buffer for each leaf."""

    tree: Any  # The treedef of an element; `None` if there are no elements.
    leaves: Sequence[Joined]
    lengths: np.ndarray
    by_column: bool = False  # Whether it was given as columns, and not as elements.

    def __len__(self) -> int:
        return len(self.lengths)

    def members(self) -> list[PyTree]:
        elements = (self.tree.unflatten(x) for x in zip(*self.leaves, strict=True))
        return [list(itertools.islice(elements, n)) for n in self.lengths]

    def member(self, client: int) -> PyTree:
        """Returns a copy of one client's data, in the form in which it was given."""
        start, end = self._ends[client] - self.lengths[client], self._ends[client]
        if self.by_column:
            return self.tree.unflatten(
                x.stacked()[start:end].copy() for x in self.leaves
            )
        return [
            self.tree.unflatten(x[i].copy() for x in self.leaves)
            for i in range(start, end)
        ]

    @functools.cached_property
    def _ends(self) -> np.ndarray:
        return np.cumsum(self.lengths)

    def flat_values(self, type_spec: fl.Type) -> list[HostData] | None:
        """Returns the flat values, if the arrays have this type as they are."""
        if not (self.leaves and isinstance(type_spec, fl.SequenceType)):
            return None
        if self.by_column:
            columns = self.tree.unflatten(leaf.stacked() for leaf in self.leaves)
            return _of_columns([columns], type_spec, self)
        # One element of each shape stands for all.
        firsts = [np.unique(leaf.sizes, return_index=True)[1] for leaf in self.leaves]
        indices = np.unique(np.concatenate(firsts))
        samples = [[leaf[i] for i in indices] for leaf in self.leaves]
        elements = list(map(self.tree.unflatten, zip(*samples, strict=True)))
        # The type may order the leaves differently, so each is found by its first
        # sample. One that had to be converted is a new array, and is not found.
        sources = {id(s[0]): leaf for s, leaf in zip(samples, self.leaves, strict=True)}
        with contextlib.suppress(structures.MismatchError, KeyError):
            [value] = bulk_convert.split([elements], type_spec, str)
            parts = [sources[id(part[0])] for part in value.parts]
            return [HostData(type_spec, parts, self.lengths)]
        return None


def gathered(columns: PyTree, rows: Sequence[np.ndarray]) -> Compact:
    """Returns clients that hold these rows of the columns, with no object for a row."""
    leaves, tree = jax.tree.flatten(columns)
    lengths = np.fromiter(map(len, rows), np.int32, len(rows))
    order = np.concatenate([np.zeros(0, np.intp), *rows])

    def chunks(column: Any) -> Iterable[np.ndarray]:
        step = max(
            _CHUNK_BYTES // max(math.prod(column.shape[1:]) * column.dtype.itemsize, 1),
            1,
        )
        return (column[order[i : i + step]] for i in range(0, len(order), step))

    parts = [_joined(chunks(x), len(order), x.shape[1:], x.dtype) for x in leaves]
    return Compact(tree, parts, lengths, by_column=True)


def _joined(
    chunks: Iterable[np.ndarray], count: int, shape: tuple[int, ...], dtype: np.dtype
) -> Joined:
    buffer = bytearray()
    for chunk in chunks:
        buffer += np.ascontiguousarray(chunk, dtype).reshape(-1).view(np.uint8).data
    sizes = np.broadcast_to(np.int32(shape[0] if shape else 1), count)
    return Joined(buffer, sizes, np.dtype(dtype), len(shape), shape[1:])


def by_column(members: Sequence[PyTree], type_spec: fl.Type) -> list[HostData] | None:
    """Returns the flat values, if each client is an array, a table or columns."""
    is_sequence = isinstance(type_spec, fl.SequenceType)
    if not is_sequence or any(type(member) is list and member for member in members):
        return None
    return _of_columns(members, type_spec, None)


def _of_columns(
    members: Sequence[PyTree], type_spec: fl.SequenceType, owner: Compact | None
) -> list[HostData] | None:
    """With an `owner`, the one member has the columns of all its clients."""
    types = structures.flat_types(type_spec.element)
    try:
        found = [
            [] if type(x) is list else _columns(x, type_spec.element) for x in members
        ]
    except structures.MismatchError:
        return None  # The general conversion finds it again, and says where it is.
    lengths = np.array(
        [len(columns[0]) if columns else 0 for columns in found], np.int32
    )
    filled = [columns for columns, length in zip(found, lengths, strict=True) if length]
    if not filled or any(
        len(x) != len(columns[0]) for columns in found for x in columns
    ):
        return None
    parts = []
    for arrays, tensor in zip(zip(*filled, strict=True), types, strict=True):
        if len({x.shape[1:] for x in arrays}) > 1:
            return None
        # A column that needed no conversion is still the owner's own buffer.
        stored = (
            [x for x in owner.leaves if np.may_share_memory(x.stacked(), arrays[0])]
            if owner
            else []
        )
        shape = arrays[0].shape[1:]
        parts.append(
            stored[0] if stored else _joined(arrays, lengths.sum(), shape, tensor.dtype)
        )
    return [HostData(type_spec, parts, owner.lengths if owner else lengths)]


def _columns(value: PyTree, element: fl.Type) -> list[np.ndarray]:
    """Lists a column for each tensor of `element`, or raises `MismatchError`."""
    is_tree = isinstance(value, Mapping | tuple)
    if isinstance(element, fl.StructType) and (is_tree or foreign.is_table(value)):
        pairs = zip(structures.fields(value, element), element, strict=True)
        return [column for pair in pairs for column in _columns(*pair)]
    shape = element.shape if isinstance(element, fl.TensorType) else None
    if shape is not None and not is_tree and not structures.has_text(element):
        rounding.require_exact_matrix(value, element.dtype)
        column = fl.TensorType(element.dtype, [None, *shape])
        return [np.asarray(structures.to_tensor(value, column))]
    raise structures.MismatchError(element, structures.describe(value))


class _Builder:
    """Appends clients to buffers one at a time, so that their data are held once."""

    def __init__(self) -> None:
        self._tree: Any = None
        # For each leaf, the one dtype, rank and inner shape of its arrays.
        self._kinds: list[set[tuple[np.dtype, int, tuple[int, ...]]]] = []
        # For each leaf, its arrays' bytes and first sizes. Both grow in place.
        self._buffers: list[tuple[bytearray, array.array[int]]] = []
        self._lengths = array.array("i")

    def add(self, member: object) -> bool:
        """Appends a client, or returns `False` and changes nothing."""
        if type(member) is not list:
            return False
        if member:
            if (parts := self._parts(member)) is None:
                return False
            for part, (buffer, sizes) in zip(parts, self._buffers, strict=True):
                buffer += b"".join([x.tobytes() for x in part])
                sizes.extend([len(x) if x.ndim else 1 for x in part])
        self._lengths.append(len(member))
        return True

    def _parts(self, member: list[PyTree]) -> list[list[np.ndarray]] | None:
        """Lists the arrays of each leaf, if all the elements are like those so far."""
        try:
            leaves, tree = jax.tree.flatten(member)
            [element] = set(jax.tree_util.treedef_children(tree))
        except (TypeError, ValueError):  # Their structures differ, or JAX has none.
            return None
        if not leaves or not all(
            (type(x) is np.ndarray or isinstance(x, np.generic))
            and x.dtype.kind not in "OSU"
            and x.dtype.names is None
            for x in leaves
        ):
            return None
        count = len(leaves) // len(member)
        parts = [leaves[i::count] for i in range(count)]
        kinds = [{(x.dtype, x.ndim, x.shape[1:]) for x in part} for part in parts]
        if self._tree is None and all(len(kind) == 1 for kind in kinds):
            self._tree, self._kinds = element, kinds
            self._buffers = [(bytearray(), array.array("i")) for _ in parts]
        return parts if (kinds, element) == (self._kinds, self._tree) else None

    def finish(self) -> Compact:
        leaves = [
            Joined(buffer, np.array(sizes, np.int32), *kind)
            for (buffer, sizes), (kind,) in zip(self._buffers, self._kinds, strict=True)
        ]
        return Compact(self._tree, leaves, np.array(self._lengths, np.int32))
