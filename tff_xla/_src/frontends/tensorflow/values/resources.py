"""The state of one call of a graph: its variables, iterators, tables and queues.

The graph passes such a resource around as a `Handle`. The *heap* is the dictionary from
handles to their current states. A state is replaced, never changed in place, so that a
traced branch or loop can carry the whole heap like any other value.
"""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

from tff_xla._src.base import errors, scopes
from tff_xla._src.frontends.tensorflow.graph import Function, Node

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for no name.
# How the names of the ops that change a resource begin.
_WRITERS = (
    "Assign",
    "InitializeTable",
    "Iterator",
    "LookupTableImport",
    "LookupTableInsert",
    "LookupTableRemove",
    "Queue",
    "ResourceApply",
    "ResourceCountUpTo",
    "ResourceScatter",
    "ResourceSparseApply",
    "ResourceStridedSliceAssign",
    "Rng",
)


@dataclasses.dataclass(frozen=True)
class Handle:
    """A resource. Handles with the same name are the same; by default, none are."""

    name: Hashable = dataclasses.field(default_factory=object)


Heap = dict[Handle, Any]
_current: contextvars.ContextVar[Heap] = contextvars.ContextVar("heap")
_path = contextvars.ContextVar[tuple[str, ...]]("path", default=())
_owner = contextvars.ContextVar("owner", default="")
_owners = itertools.count()


def current() -> Heap:
    """Returns the heap of the running graph."""
    return _current.get()


def using(heap: Heap) -> AbstractContextManager[Heap]:
    """Makes `heap` the current one."""
    return scopes.setting(_current, heap)


def path() -> tuple[str, ...]:
    """Returns the names of the running functions, and of the nodes that called them."""
    return _path.get()


def at(*names: str) -> AbstractContextManager[object]:
    """Makes `names` the path."""
    return scopes.setting(_path, names)


def apart() -> AbstractContextManager[object]:
    """Gives new resources names that those of no other graph have."""
    return scopes.setting(_owner, f" (graph {next(_owners)})")


def allocate(state: object = None, node: Node | None = None) -> Handle:
    """Returns a new resource, or the one that has the name that `node` gives."""
    name = node and (node["shared_name"] or f"{node.name}#{node.serial}")
    handle = Handle(name + _owner.get()) if name and name != _ANONYMOUS else Handle()
    current().setdefault(handle, state)
    return handle


def read(handle: Handle) -> Any:
    """Returns what the handle stands for."""
    if (state := current().get(handle)) is None:
        raise ValueError(f"The resource `{handle.name}` is not initialized.")
    return state


def write(handle: Handle, state: object) -> None:
    """Replaces what the handle stands for."""
    current()[handle] = state


def may_write(function: Function) -> bool:
    """Tells whether the function changes a resource, or a seeded op's generator."""
    return any(
        node.op.startswith(_WRITERS)
        or any(key in node and node[key] for key in ("seed", "seed2"))
        for node in function.walk()
    )


class Snapshot:
    """The current resources, as a list that a trace can take and return."""

    def __init__(self) -> None:
        self._handles = list(current())
        self.states = list(current().values())

    def run(self, fn: Callable[[], object], states: list[object]) -> list[Any]:
        """Returns the result of `fn` and the states after it. The heap stays as is."""
        with using(dict(zip(self._handles, states, strict=True))) as heap:
            result = fn()
        states = [heap.pop(handle) for handle in self._handles]
        if any(isinstance(h.name, str) and x is not None for h, x in heap.items()):
            raise errors.NotCompilableError("it makes a resource inside control flow")
        return [result, states]

    def commit(self, states: list[object]) -> None:
        """Puts `states` on the heap."""
        current().update(zip(self._handles, states, strict=True))
