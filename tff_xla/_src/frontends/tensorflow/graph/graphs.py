"""A parsed graph: its nodes, its functions, and the order in which nodes run."""

import copy
import functools
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tff_xla._src.frontends.tensorflow.graph import attributes, op_registry

_serial = itertools.count()


class Edge(NamedTuple):
    """An output of a node: `node:position`, or in functions `node:output:position`."""

    node: str
    output: str | None
    position: int

    @classmethod
    def parse(cls, text: str) -> "Edge":
        node, *rest = text.split(":")
        position = int(rest.pop()) if rest and rest[-1].isdigit() else 0
        return cls(node, rest[0] if rest else None, position)

    def __str__(self) -> str:
        return f"`{':'.join(str(part) for part in self if part is not None)}`"


class Node:
    """An op in a graph. `node["name"]` is an attribute, or else its default."""

    def __init__(self, proto: Any, library: "Library") -> None:
        self.name: str = proto.name
        self.op: str = proto.op
        self.library = library
        self.inputs = [Edge.parse(x) for x in proto.input if not x.startswith("^")]
        self.after = [x[1:] for x in proto.input if x.startswith("^")]
        self._encoded = {entry.key: entry.value for entry in proto.attr}
        self._decoded: dict[str, Any] = {}
        self.serial = next(_serial)  # Nodes of different functions share names.
        self.wanted: set[int] = set()  # The positions of the outputs that are read.

    def fresh_copy(self) -> "Node":
        """Returns the node for another function, which wants none of it yet."""
        node = copy.copy(self)
        node.wanted = set()
        return node

    def __contains__(self, key: str) -> bool:
        return key in self._encoded

    def __getitem__(self, key: str) -> Any:
        if key in self._encoded:
            if key not in self._decoded:
                self._decoded[key] = attributes.decode(self._encoded[key])
            return self._decoded[key]
        if key not in (defaults := op_registry.RULES[self.op].defaults):
            raise ValueError(f"{self} lacks the attribute `{key}`.")
        return defaults[key]

    def __str__(self) -> str:
        return f"`{self.op}` (node {self.name})"

    def binary(self, key: str) -> bytes:
        """Returns a string attribute as bytes."""
        return self[key].encode(errors="surrogateescape")

    def function(self, key: str) -> "Function":
        """Returns the function that an attribute names."""
        return self.library[self[key]]

    @property
    def output_names(self) -> Sequence[str]:
        """How function bodies refer to the outputs, if there are several."""
        if self.op in self.library:
            return self.library.output_names(self.op)
        return op_registry.RULES[self.op].outputs

    @property
    def constant_bytes(self) -> int:
        """How large the node says that its constant is."""
        value = self._encoded.get("value")
        return 0 if value is None else attributes.declared_bytes(value)

    @functools.cached_property
    def callees(self) -> list[str]:
        """The names of the functions that the node may call."""
        return [self.op] * (self.op in self.library) + [
            name
            for key, value in self._encoded.items()
            if not key.startswith("_")
            for name in attributes.function_names(value)
        ]


class Function:
    """The nodes that `results` need, given `parameters`, in the order they run.

    Those in `first` and `last` run for their effects. A result may be `None`.
    """

    def __init__(
        self,
        name: str,
        nodes: Iterable[Node],
        parameters: Sequence[Edge],
        results: Sequence[Edge | None],
        first: Sequence[str] = (),
        last: Sequence[str] = (),
    ) -> None:
        self.name, self.parameters, self.results = name, parameters, results
        self.effects = (*first, *last)
        every: dict[str, Node] = {}
        for node in nodes:
            if every.setdefault(node.name, node) is not node:
                raise ValueError(f"The TensorFlow graph has two nodes `{node.name}`.")
        given = {edge.node for edge in parameters}
        order = _sorted(every, first, given)
        returned = [edge for edge in results if edge]
        done = given.union(node.name for node in order)
        order += _sorted(every, [*last, *(edge.node for edge in returned)], done)
        self.nodes = {node.name: node.fresh_copy() for node in order}
        _link_selections(self.nodes)
        edges = [*returned, *(edge for node in order for edge in node.inputs)]
        for edge in edges:
            if edge.node in self.nodes:
                self.nodes[edge.node].wanted.add(edge.position)
        read = {edge.node for edge in edges}
        self.used = {i for i, edge in enumerate(parameters) if edge.node in read}
        self._parts: dict[frozenset[int], Function] = {}

    def returning(self, wanted: Collection[int]) -> "Function":
        """Returns the function with `None` for every other result."""
        if len(key := frozenset(wanted)) == len(self.results):
            return self
        if key not in self._parts:
            results = [x if i in key else None for i, x in enumerate(self.results)]
            nodes = self.nodes.values()
            self._parts[key] = Function(
                self.name, nodes, self.parameters, results, last=self.effects
            )
        return self._parts[key]

    def computing(self, edge: Edge) -> "Function":
        """Returns the function, without effects, from the parameters to `edge`."""
        return Function(self.name, self.nodes.values(), self.parameters, [edge])

    def source(self, edge: Edge | None) -> Node | int | None:
        """Looks through `Identity` for the node, or the index of the parameter."""
        while edge and edge.node in self.nodes:
            if self.nodes[edge.node].op != "Identity":
                return self.nodes[edge.node]
            edge = self.nodes[edge.node].inputs[0]
        return edge and self.parameters.index(edge)

    def producer(self, edge: Edge | None, *ops: str) -> Node | None:
        """Returns the `source` of `edge` if that is a node with one of `ops`."""
        node = self.source(edge)
        return node if isinstance(node, Node) and node.op in ops else None

    @functools.cached_property
    def unchanged(self) -> set[int]:
        """The positions at which the function returns its parameter."""
        return {i for i, edge in enumerate(self.results) if self.source(edge) == i}

    @functools.cached_property
    def ops(self) -> frozenset[str]:
        """The ops that may run, in this function or in those it calls."""
        return frozenset(n.op for n in self.walk() if n.op not in n.library)

    @functools.cached_property
    def last_uses(self) -> dict[str, list[str]]:
        """For each node, those whose outputs are not needed after it."""
        last = {x.node: name for name, node in self.nodes.items() for x in node.inputs}
        for edge in filter(None, self.results):
            last.pop(edge.node, None)
        uses: dict[str, list[str]] = {}
        for source, user in last.items():
            uses.setdefault(user, []).append(source)
        return uses

    def walk(self) -> Iterator[Node]:
        """Yields the nodes, and those of every function that they may call."""
        pending, seen = [self], set()
        while pending:
            for node in pending.pop().nodes.values():
                yield node
                for name in node.callees:
                    if name not in seen:
                        seen.add(name)
                        pending.append(node.library[name])


def _link_selections(nodes: dict[str, Node]) -> None:
    """Gives each later `Where` of a mask the first one's result as a second input.

    Its rule takes its length from there, so that the two are known to be equally long.
    """
    firsts: dict[Edge, str] = {}
    for node in nodes.values():
        if node.op == "Where" and node.inputs:
            mask = node.inputs[0]
            while mask.node in nodes and nodes[mask.node].op in ("Identity", "Reshape"):
                mask = nodes[mask.node].inputs[0]
            if (first := firsts.setdefault(mask, node.name)) != node.name:
                node.inputs = [node.inputs[0], Edge(first, None, 0)]


class Library:
    """The functions of a graph, each prepared when it is first used."""

    def __init__(self, proto: Any) -> None:
        self._protos = {f.signature.name: f for f in proto.function}
        self._functions: dict[str, Function] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._protos

    def output_names(self, name: str) -> list[str]:
        """Returns the names of a function's results."""
        return [x.name for x in self._protos[name].signature.output]

    def __getitem__(self, name: str) -> Function:
        if name not in self._protos:
            raise ValueError(f"The TensorFlow graph lacks the function `{name}`.")
        if name not in self._functions:
            proto = self._protos[name]
            returned = {pair.key: pair.value for pair in proto.ret}
            outputs = self.output_names(name)
            self._functions[name] = Function(
                name,
                (Node(node, self) for node in proto.node),
                [Edge.parse(x.name) for x in proto.signature.input],
                [Edge.parse(returned.get(x, x)) for x in outputs],
                last=[pair.value for pair in proto.control_ret],
            )
        return self._functions[name]


def _sorted(
    nodes: dict[str, Node], targets: Sequence[str], done: Collection[str]
) -> list[Node]:
    """Orders what `targets` need. Where edges allow, the order is the program's."""
    live = {node.name for node in _post_order(nodes, targets, done)}
    return list(_post_order(nodes, [name for name in nodes if name in live], done))


def _post_order(
    nodes: dict[str, Node], targets: Sequence[str], done: Collection[str]
) -> Iterator[Node]:
    finished, entered = set(done), set()
    stack = [(name, False) for name in reversed(targets)]
    while stack:
        name, ready = stack.pop()
        if name in finished:
            continue
        if name not in nodes:
            raise ValueError(f"The TensorFlow graph lacks the node `{name}`.")
        node = nodes[name]
        # The cycles of TensorFlow 1 loops are left for their ops to be refused.
        if ready or node.op == "NextIteration":
            finished.add(name)
            yield node
        elif name in entered:
            raise ValueError(f"The TensorFlow graph has a cycle through `{name}`.")
        else:
            entered.add(name)
            sources = [*(edge.node for edge in node.inputs), *node.after]
            stack += [(name, True), *((source, False) for source in sources[::-1])]
