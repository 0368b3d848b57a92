"""A population's arrays end to end, so that its snapshot is also what a CPU reads."""

import array
import contextlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import federated_language as fl
import jax
import numpy as np

from tff_xla._src import structures
from tff_xla._src.runtime import clients, joined, splitting


def store(members: Iterable[Any]) -> "Compact | list[Any]":
    """Keeps clients compactly if each is a list of alike elements, else as they are."""
    members, builder = iter(members), _Builder()
    for member in members:
        if not builder.add(member):
            return [*builder.finish().members(), member, *members]
    return builder.finish()


class Compact:
    """Clients whose elements have one structure, with a `Joined` for each leaf."""

    def __init__(
        self, tree: Any, leaves: Sequence[joined.Joined], lengths: np.ndarray
    ) -> None:
        self._tree, self._leaves, self._lengths = tree, leaves, lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def members(self) -> list[Any]:
        elements = (self._tree.unflatten(x) for x in zip(*self._leaves, strict=True))
        return [list(itertools.islice(elements, n)) for n in self._lengths]

    def atoms(self, spec: fl.Type) -> list[clients.OnHost] | None:
        """Returns the atoms, if the arrays have the type `spec` as they are."""
        if not (self._leaves and isinstance(spec, fl.SequenceType)):
            return None
        # One element of each shape stands for all.
        firsts = [np.unique(leaf.sizes, return_index=True)[1] for leaf in self._leaves]
        indices = np.unique(np.concatenate(firsts))
        samples = [[leaf[i] for i in indices] for leaf in self._leaves]
        elements = list(map(self._tree.unflatten, zip(*samples, strict=True)))
        sources = {
            id(s[0]): leaf for s, leaf in zip(samples, self._leaves, strict=True)
        }
        with contextlib.suppress(structures.MismatchError, KeyError):
            [atom] = splitting.split([elements], spec, str)
            parts = [sources[id(part[0])] for part in atom.parts]
            return [clients.OnHost(spec, parts, self._lengths)]
        return None


class _Builder:
    def __init__(self) -> None:
        self._tree: Any = None
        self._kinds: list[Any] = []
        self._buffers: list[bytearray] = []  # They grow in place.
        self._sizes: list[array.array[int]] = []
        self._lengths = array.array("i")

    def add(self, member: Any) -> bool:
        """Appends a client, or returns `False` and changes nothing."""
        if type(member) is not list:
            return False
        if member:
            if (parts := self._parts(member)) is None:
                return False
            for part, buffer, sizes in zip(
                parts, self._buffers, self._sizes, strict=True
            ):
                buffer += b"".join([x.tobytes() for x in part])
                sizes.extend([len(x) if x.ndim else 1 for x in part])
        self._lengths.append(len(member))
        return True

    def _parts(self, member: list[Any]) -> list[list[Any]] | None:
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
            self._buffers = [bytearray() for _ in parts]
            self._sizes = [array.array("i") for _ in parts]
        return parts if (kinds, element) == (self._kinds, self._tree) else None

    def finish(self) -> Compact:
        leaves = [
            joined.Joined(buffer, np.array(sizes, np.int32), *kind)
            for buffer, sizes, (kind,) in zip(
                self._buffers, self._sizes, self._kinds, strict=True
            )
        ]
        return Compact(self._tree, leaves, np.array(self._lengths, np.int32))
