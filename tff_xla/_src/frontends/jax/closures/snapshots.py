"""Runs a function on the objects that it was captured with, as they were then.

An object that has not changed is used itself, so it keeps its identity. One that has
is replaced by a copy from the record, and so is all that leads to it.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import Jaxpr
from tff_xla._src.frontends.jax.closures import code, copies, graph, kinds
from tff_xla._src.frontends.jax.closures.graph import Node

_BINDINGS = (kinds.Cell, kinds.Function)
_recorded = contextvars.ContextVar[set["Snapshot"] | None]("recorded", default=None)
_is_checked = contextvars.ContextVar("is_checked", default=False)


def capture(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Fixes the Python variables that a function sees, at their present values.

    `tff_xla.computation` does this itself. Use `capture` for a function that a
    computation will call, but that is written earlier, while its variables may still
    change.

    Args:
        fn: Any callable. Its closure, its globals and the attributes that it reads are
            recorded, at any depth. What it changes itself stays shared, and so does
            the state of files and libraries.

    Returns:
        A callable that takes the same arguments as `fn`.

    Examples:
        >>> scaled = [tff_xla.capture(lambda x: rate * x) for rate in (1, 2, 3)]
        >>> [fn(10) for fn in scaled]
        [10, 20, 30]
    """
    return fn if isinstance(fn, Snapshot) else Snapshot(fn)


@contextlib.contextmanager
def recording() -> Iterator[set["Snapshot"]]:
    """Yields the snapshots that are called in the block."""
    called: set[Snapshot] = set()
    token = _recorded.set(called)
    try:
        yield called
    finally:
        _recorded.reset(token)
        if (outer := _recorded.get()) is not None:
            outer |= called


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """In the block a change that copies cannot hide is no error: a trace shows it."""
    token = _is_checked.set(True)
    try:
        yield
    finally:
        _is_checked.reset(token)


def share_with_callbacks(called: Iterable["Snapshot"], jaxpr: Jaxpr) -> None:
    """A callback runs with the program, and reads and writes the objects themselves."""
    eqns = jaxprs.walk(jaxpr)
    if callbacks := [e.params["callback"] for e in eqns if "callback" in e.params]:
        for snapshot in called:
            snapshot.share(callbacks)


class Snapshot:
    """A captured function."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__name__ = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        self.__doc__, self.__wrapped__ = fn.__doc__, fn
        self._graph = graph.Graph(fn)
        self._lock = threading.RLock()
        self._changed: dict[Node, list[object]] = {}  # With the keys that differ.
        self._shared: dict[Node, set[str]] = {}  # Names that stay live.
        self._live: set[Node] = set()  # Objects that do so as a whole.
        self._has_run = False
        self._copies: copies.Copies | None = None
        self._outdated = True
        self._share_assigned()

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if (called := _recorded.get()) is not None:
            called.add(self)
        used = self._current()
        if used.missed and not _is_checked.get():
            raise errors.ChangedError(
                f"{self._graph.describe(self._changed)} changed after "
                f"`{self.__name__}` was defined, and the methods of the pytree class "
                f"`{used.missed[0].value.__name__}` would see the new value. Define "
                "it after the change, or keep the value in an attribute of the object."
            )
        try:
            result = used.root(*args, **kwargs)
            self._has_run = True
            return result
        except Exception as error:
            if names := self._graph.describe(self._changed):
                error.add_note(
                    f"`{self.__name__}` sees {names} as when it was defined. Define it "
                    "after the change, or pass the value as an argument."
                )
            raise
        finally:
            with self._lock:
                self._note_writes(used)

    def __reduce__(self) -> tuple[object, ...]:
        """Lets what holds it be copied or pickled, as it could with the function."""
        root = self._current().root
        return capture, (root if self._changed else self.__wrapped__,)

    def share(self, callbacks: list[object]) -> None:
        """Leaves live the objects that `callbacks` reach."""
        with self._lock:
            made = self._copies.made if self._copies else {}
            nodes = self._graph.nodes | {id(x): node for node, (x, _) in made.items()}
            reached = graph.Graph(tuple(callbacks), self._graph.home)
            for key, found in reached.nodes.items():
                if key in nodes and not isinstance(found.kind, _BINDINGS):
                    data = [k for k, x in found.parts.items() if not _is_code(x)]
                    self._share(nodes[key], data)

    def _current(self) -> copies.Copies:
        with self._lock:
            self._note_changes()
            if self._copies is None or self._outdated:
                made = copies.Copies(self._graph, self._changed.keys(), self._shared)
                self._copies, self._outdated = made, False
            return self._copies

    def _share(self, node: Node, keys: Iterable[object]) -> None:
        kind = node.kind
        if not kind.mutable or node in self._live:
            return
        names = {key for key in keys if isinstance(key, str)}
        if isinstance(kind, kinds.Array | kinds.Cell) or (
            isinstance(kind, kinds.Instance) and kind.has_items
        ):
            self._live.add(node)
            node.parts = {}
        elif names <= self._shared.get(node, set()):
            return
        else:
            self._shared.setdefault(node, set()).update(names)
            node.parts = {k: x for k, x in node.parts.items() if k not in names}
        self._changed.pop(node, None)  # The next call looks at the rest again.
        self._outdated = True

    def _share_assigned(self) -> None:
        """Leaves live the names that any of the functions assigns to."""
        nodes = self._graph.nodes
        functions = {
            node: code.uses(node.value.__code__)
            for node in nodes.values()
            if isinstance(node.kind, kinds.Function)
        }
        for node, uses in functions.items():
            for name in uses.assigned_cells:
                if cell := nodes.get(id(node.parts.get(("cell", name)))):
                    self._share(cell, ())
            for other, its in functions.items() if uses.assigned_globals else ():
                if other.value.__globals__ is node.value.__globals__:
                    named = its.globals | its.assigned_globals
                    self._share(other, uses.assigned_globals & named)

    def _differences(self, node: Node, old: kinds.Parts, value: object) -> kinds.Parts:
        """Returns the parts of `value` that are not as in `old`; `None` if gone."""
        if not node.kind.mutable or node in self._live:
            return {}
        new = node.kind.read(value, self._graph.names)
        if isinstance(node.kind, kinds.Array):
            return {} if new == old else dict.fromkeys(old)
        return {
            key: new.get(key)
            for key in (old.keys() | new.keys()) - self._shared.get(node, set())
            if key not in old or key not in new or old[key] is not new[key]
        }

    def _note_changes(self) -> None:
        late = []
        for node in self._graph.nodes.values():
            different = self._differences(node, node.parts, node.value)
            for key in different.keys() - node.parts.keys():
                if self._is_late(node, key):
                    node.parts[key] = different.pop(key)
                    late.append(node.parts[key])
            if different and node not in self._changed:
                self._changed[node], self._outdated = list(different), True
        if late:
            self._outdated = True
            self._graph.extend(late)
            self._share_assigned()

    def _is_late(self, node: Node, key: object) -> bool:
        """A name that had no value yet, as of a helper further down, gets its first."""
        if isinstance(node.kind, (*_BINDINGS, kinds.Module)):
            return True
        is_class = isinstance(node.kind, kinds.Class)
        bases = node.value.__mro__[1:] if is_class else type(node.value).__mro__
        inherited = any(key in vars(base) for base in bases)
        return isinstance(key, str) and not self._has_run and not inherited

    def _note_writes(self, used: copies.Copies) -> None:
        """Leaves live what the function changes itself, such as a list of its calls."""
        for node in self._graph.nodes.values():
            value, before = used.made.get(node, (node.value, node.parts))
            is_known = node in used.made or node not in self._changed
            if isinstance(node.kind, kinds.Function) and value is not node.value:
                own, module = value.__globals__, node.value.__globals__
                for name in own.keys() & self._shared.get(node, ()):
                    module[name] = own.pop(name)
            if not isinstance(node.kind, kinds.WITH_ATTRIBUTES) or not is_known:
                continue
            if written := self._differences(node, before, value):
                self._share(node, written)


def _is_code(value: object) -> bool:
    return isinstance(value, type) or hasattr(type(value), "__get__")
