"""Makes the objects of a record anew, where the originals will not do."""

import collections
import types
from collections.abc import Mapping, Set
from typing import Any

from tff_xla._src.frontends.jax.closures import code, kinds
from tff_xla._src.frontends.jax.closures.graph import Graph, Node


class Copies:
    """The copies that stand in for `changed` objects, and for those that hold them.

    Three things are copied although they have not changed. JAX may read a NumPy array
    long after the trace. And it keeps traces by function, so a function with variables
    would find those of other values, as would `jit` and its like around it.

    Attributes:
        root: What stands in for the graph's root.
        made: For each node that has a copy, the copy and its first parts.
        missed: The classes that would need a copy, and can have none.
    """

    def __init__(
        self, graph: Graph, changed: Set[Node], shared: Mapping[Node, Set[str]]
    ) -> None:
        self._graph, self._shared = graph, shared
        nodes = list(graph.nodes.values())
        self._variable = graph.holders(filter(_has_variables, nodes))
        unsafe = [n for n in nodes if isinstance(n.kind, kinds.Array) and n.parts]
        unsafe += filter(_is_transform, self._variable)
        stale = graph.holders(changed, _is_copyable)
        self.missed = [
            node
            for node in nodes
            if not _is_copyable(node) and stale & {node, *graph.children(node)}
        ]
        self._stale = stale.difference(self.missed) | graph.holders(
            unsafe, lambda n: n not in shared and not isinstance(n.kind, kinds.Class)
        )
        self._copies: dict[Node, Any] = {}
        self._unfilled = collections.deque[Node]()
        self.root = self._stand_in(graph.root)
        filled = []
        while self._unfilled:
            node = self._unfilled.popleft()
            filled.append((node, {k: self._stand_in(x) for k, x in node.parts.items()}))
        # A key needs its attributes before it is hashed.
        for node, parts in sorted(filled, key=lambda pair: 0 in pair[1]):
            node.kind.fill(self._copies[node], self._unrecorded(node) | parts)
        self.made = {
            node: (copy, node.kind.read(copy, graph.names) if _is_object(node) else {})
            for node, copy in self._copies.items()
        }

    def _stand_in(self, value: Any) -> Any:
        node = self._graph.nodes.get(id(value))
        if node is None or not (node in self._stale or self._is_rebound(node)):
            return value
        if node not in self._copies:
            kind, parts = node.kind, node.parts
            needed = {k: self._stand_in(x) for k, x in parts.items() if kind.needs(k)}
            self._copies[node] = kind.make(value, needed)
            if kind.mutable:
                self._unfilled.append(node)
        return self._copies[node]

    def _is_rebound(self, node: Node) -> bool:
        """Tells whether it is copied along with what holds it, and only then."""
        if isinstance(node.kind, kinds.Cell):
            return bool(node.parts)
        if not isinstance(node.kind, kinds.Function) or not node.kind.users:
            return False
        assigns = code.uses(node.value.__code__).assigned_globals
        return node in self._variable and not assigns

    def _unrecorded(self, node: Node) -> kinds.Parts:
        if not isinstance(node.kind, kinds.Instance):
            return {}
        recorded = self._graph.read(node).keys() - self._shared.get(node, set())
        found = kinds.attributes(node.value)
        return {name: found[name] for name in found if name not in recorded}


def _is_object(node: Node) -> bool:
    return isinstance(node.kind, kinds.WITH_ATTRIBUTES)


def _is_copyable(node: Node) -> bool:
    return not isinstance(node.kind, kinds.Class) or node.kind.copyable


def _has_variables(node: Node) -> bool:
    """JAX's own functions, such as `jax.nn.relu`, have none."""
    kind, parts = node.kind, node.parts.values()
    if isinstance(kind, kinds.Function):
        return kind.users and not all(
            callable(x) or isinstance(x, types.ModuleType) for x in parts
        )
    if isinstance(kind, kinds.Partial):
        return any(isinstance(x, list | dict | set) for x in parts)
    if isinstance(kind, kinds.Instance):
        return not kind.has_items and not _is_jaxs(node.value)
    return _is_object(node) and _is_copyable(node)


def _is_transform(node: Node) -> bool:
    kind = node.kind
    return isinstance(kind, kinds.Jitted) or (
        isinstance(kind, kinds.Function | kinds.Instance)
        and callable(node.value)
        and _is_jaxs(node.value)
    )


def _is_jaxs(value: Any) -> bool:
    is_function = isinstance(value, types.FunctionType)
    module = value.__globals__ if is_function else code.module_of(type(value))
    return code.package(module) == "jax"
