"""A record of all the Python objects that a function reaches."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from tff_xla._src.frontends.jax.closures import code, kinds


@dataclasses.dataclass(eq=False)
class Node:
    """An object, and the parts that it had when it was recorded."""

    value: Any
    kind: kinds.Kind
    parts: kinds.Parts


class Graph:
    """Follows only the attributes that some function in it names.

    So a method of a trainer does not record the trainer's data sets.
    """

    def __init__(self, root: object, home: str | None = None) -> None:
        self.root, self.home = root, home or _home(root)
        self.nodes: dict[int, Node] = {}
        self.names: set[str] = set()
        self.extend([root])

    def extend(self, roots: Iterable[object]) -> None:
        """Records what is not recorded yet."""
        pending = list(roots)
        while pending:
            known = set(self.names)
            while pending:
                pending += self._add(pending.pop())
            if added := self.names - known:
                for node in self.nodes.values():
                    if isinstance(node.kind, kinds.WITH_ATTRIBUTES):
                        old = node.kind.read(node.value, self.names - added)
                        for key, part in self.read(node).items():
                            if key not in old and key not in node.parts:
                                node.parts[key] = part
                                pending.append(part)

    def read(self, node: Node) -> kinds.Parts:
        """Returns the parts that the object has now."""
        return node.kind.read(node.value, self.names)

    def children(self, node: Node) -> Iterator[Node]:
        return filter(None, map(self.nodes.get, map(id, node.parts.values())))

    def holders(
        self, start: Iterable[Node], passes: Callable[[Node], bool] = bool
    ) -> set[Node]:
        """Returns `start`, and what leads to it through nodes that `passes` accepts."""
        parents = collections.defaultdict(list)
        for node in filter(passes, self.nodes.values()):
            for child in self.children(node):
                parents[child].append(node)
        pending = list(start)
        found = set(pending)
        while pending:
            new = set(parents[pending.pop()]) - found
            found |= new
            pending += new
        return found

    def describe(self, keys: Mapping[Node, Iterable[object]]) -> str:
        """Names the variables that hold these parts."""
        labels: dict[Node, str] = {}
        for node in self.nodes.values():
            for key, part in node.parts.items():
                if child := self.nodes.get(id(part)):
                    labels.setdefault(child, _name(key) or labels.get(node, ""))
        names = {_name(k) or labels.get(n) for n in keys for k in keys[n]}
        return ", ".join(f"`{name}`" for name in sorted(filter(None, names))[:5])

    def _add(self, value: Any) -> Iterable[object]:
        if id(value) in self.nodes or (kind := kinds.of(value, self.home)) is None:
            return ()
        if isinstance(kind, kinds.Function):
            uses = code.uses(value.__code__)
            reflection = {"getattr", "vars"} & uses.globals
            self.names |= (
                uses.attributes | reflection
                if kind.users
                else uses.attributes - {"__dict__"}
            )
        node = self.nodes[id(value)] = Node(value, kind, kind.read(value, self.names))
        return node.parts.values()


def _name(key: object) -> str | None:
    name = key[-1] if isinstance(key, tuple) and key else key
    return name if isinstance(name, str) and name != kinds.CLASS else None


def _home(fn: Any) -> str:
    """Returns the module of the code that `fn` wraps."""
    while isinstance(fn := inspect.unwrap(fn), functools.partial):
        fn = fn.func
    return str(getattr(fn, "__globals__", {}).get("__name__", type(fn).__module__))
