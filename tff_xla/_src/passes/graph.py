"""A jaxpr as a graph, in which a value knows what makes it and what uses it.

Calls are inlined, so that a pattern may reach across a `jit`. Control flow stays one
node, and its bodies become graphs of their own. This pass turns `-(-x) + y` into
`x + y`, wherever a jaxpr negates anything:

    def _direct(node: Node) -> Callable[..., jax.Array] | None:
        outer = node.inputs[0].made_by("neg")
        if not (inner := outer and outer.inputs[0].made_by("neg")):
            return None
        node.read([inner.inputs[0], node.inputs[1]])
        return lax.add

    NEGATIONS = GraphPass(
        "negations",
        lambda graph: graph.expand(_direct, "add"),
        lambda eqn: eqn.primitive.name == "neg",
    )

Later passes see the equations that `Graph.expand` adds. `Node.replace` instead hides a
function in one node, as the call of a kernel needs.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Arrays, Aval, Jaxpr

Shape = tuple[int, ...]  # After padding, no size is symbolic.
Run = Callable[..., Sequence[Any]]  # From a node's operands to its results.

# These are made once, however often they occur: padding computes the same mask many
# times. Arithmetic is shared only on sizes, or a value would gain users that do not
# let a kernel take it over.
_MOVES = frozenset({"split", "transpose"})
_OF_SIZES = frozenset(
    {"and", "broadcast_in_dim", "convert_element_type", "iota", "lt"}
    | {"add", "max", "min", "mul", "sub"}
)


@dataclasses.dataclass(eq=False)
class Value:
    """An input, a literal or a result of a node."""

    aval: Aval
    node: "Node | None" = None
    array: Any = None  # Known from the start, unless there is a node.
    literal: bool = False
    users: "list[Node]" = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    def made_by(self, *names: str) -> "Node | None":
        """Returns its node, if that applies one of these primitives."""
        return self.node if self.node and self.node.name in names else None

    def only_user(self, *names: str) -> "Node | None":
        """Returns the node that uses it, if there is just one, with such a name."""
        only = len(self.users) == 1 and self.users[0].name in names
        return self.users[0] if only else None


@dataclasses.dataclass(eq=False)
class Node:
    """An equation, or what has taken its place."""

    name: str  # Of the primitive, unless there is a `run`.
    eqn: core.JaxprEqn
    position: int
    run: Run | None = None
    inputs: list[Value] = dataclasses.field(default_factory=list)
    outputs: list[Value] = dataclasses.field(default_factory=list)
    removed: bool = False

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def output(self) -> Value:
        [output] = self.outputs
        return output

    def read(self, inputs: Sequence[Value]) -> None:
        """Makes these its inputs, and removes the nodes that nothing needs any more."""
        dropped, self.inputs = [(self, value) for value in self.inputs], list(inputs)
        for value in inputs:
            value.users.append(self)
        while dropped:
            user, value = dropped.pop()
            value.users.remove(user)
            if (maker := value.node) and maker.is_unused():
                dropped += [(maker, value) for value in maker.inputs]
                maker.inputs, maker.removed = [], True

    def replace(self, name: str, run: Run, inputs: Sequence[Value]) -> None:
        """Computes the same outputs in another way, from earlier values."""
        self.name, self.run = name, run
        self.read(inputs)

    def is_unused(self) -> bool:
        return not (self.eqn.effects or any(value.users for value in self.outputs))


# Returns a function from a node's inputs to its outputs, or `None` to keep the node.
Substitute = Callable[[Node], Callable[..., Any] | None]


class Graph:
    """The nodes of a jaxpr, in order. The last, `result`, reads its outputs."""

    def __init__(
        self, jaxpr: Jaxpr, args: Sequence[Any], consts: Sequence[Any] | None = None
    ) -> None:
        self.nodes: list[Node] = []
        self._literals: dict[Hashable, Value] = {}
        self._shared: dict[Hashable, list[Value]] = {}
        given = jaxprs.inputs(jaxpr, args, consts)
        inputs = {var: Value(var.aval, array=x) for var, x in given.items()}  # type: ignore[arg-type]
        self.inputs = [inputs[var] for var in compat.opened(jaxpr)[0].invars]
        self.result = Node("result", None, 0)  # type: ignore[arg-type]
        self.result.read(self._inline(jaxpr, inputs))
        self._prune()

    def named(self, *names: str) -> Iterator[Node]:
        """Yields such nodes in order, except those that are removed meanwhile."""
        return (node for node in self.nodes if node.name in names and not node.removed)

    def contents(self) -> list[Any]:
        """Returns something that compares unequal once a pass has changed a node."""
        return [(node, node.run, node.inputs) for node in (*self.nodes, self.result)]

    def expand(self, substitute: Substitute, *names: str) -> None:
        """Puts the equations of a function in the place of each node that gets one."""
        old, self.nodes = self.nodes, []
        for node in old:
            wanted = node.name in names and not node.removed
            if not (function := substitute(node) if wanted else None):
                node.position = len(self.nodes)
                self.nodes.append(node)
                continue
            results = self.insert(node, function, node.inputs)
            new = dict(zip(node.outputs, results, strict=True))
            for user in dict.fromkeys(u for x in node.outputs for u in x.users):
                user.read([new.get(x, x) for x in user.inputs])
            node.read([])
        self._prune()

    def insert(
        self, node: Node, function: Callable[..., Any], inputs: Sequence[Value]
    ) -> list[Value]:
        """Adds a function's equations before the `node` that `expand` has reached."""
        with jaxprs.context_of(node.eqn):
            callee = jax.make_jaxpr(function)(*(x.aval for x in inputs))
        self._shared = {}  # What it held may come later, or have been removed.
        return self._call(callee, list(inputs))

    def _prune(self) -> None:
        self.result.position = len(self.nodes)
        for node in reversed(self.nodes):
            if not node.removed and node.is_unused():
                node.read([])
                node.removed = True

    def evaluate(self, rule: jaxprs.Rule) -> Arrays:
        """Returns the outputs. `rule` evaluates the equations that are still there."""
        for node in self.nodes:
            if not node.removed:
                args = [value.array for value in node.inputs]
                with jaxprs.context_of(node.eqn):
                    results = node.run(*args) if node.run else rule(node.eqn, args)
                for value, result in zip(node.outputs, results, strict=True):
                    value.array = result
        return [value.array for value in self.result.inputs]

    def _inline(self, jaxpr: Jaxpr, env: dict[core.Var, Value]) -> list[Value]:
        def read(atom: jaxprs.Atom) -> Value:
            return self._literal(atom) if isinstance(atom, core.Literal) else env[atom]

        for eqn in jaxpr.eqns:
            outputs = self._apply(eqn, list(map(read, eqn.invars)))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def _literal(self, atom: Any) -> Value:
        value = Value(atom.aval, array=atom.val, literal=True)
        if value.shape:
            return value
        key = atom.aval, np.asarray(atom.val).tobytes()
        return self._literals.setdefault(key, value)

    def _call(self, callee: Jaxpr, inputs: list[Value]) -> list[Value]:
        jaxpr, consts = compat.opened(callee)
        pairs = zip(jaxprs.avals(jaxpr.constvars), consts, strict=True)
        own = [Value(aval, array=x) for aval, x in pairs]
        return self._inline(jaxpr, jaxprs.inputs(jaxpr, inputs, own))

    def _apply(self, eqn: core.JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, callee = eqn.primitive.name, jaxprs.callee(eqn)
        if callee is not None:
            if compat.prevents_cse(eqn):
                barrier = Node("barrier", eqn, len(self.nodes), jaxprs.recomputed)
                inputs = self._add(barrier, inputs, jaxprs.avals(eqn.invars))
            return self._call(callee, inputs)
        if name == "stop_gradient":
            return inputs
        node, avals = Node(name, eqn, len(self.nodes)), jaxprs.avals(eqn.outvars)
        of_sizes = name in _OF_SIZES and avals[0].dtype in (np.bool_, np.int32)
        if not (of_sizes or name in _MOVES):
            return self._add(node, inputs, avals)
        key = name, *inputs, *eqn.params.items()
        if key not in self._shared:
            self._shared[key] = self._add(node, inputs, avals)
        return self._shared[key]

    def _add(self, node: Node, inputs: list[Value], avals: list[Aval]) -> list[Value]:
        node.read(inputs)
        node.outputs = [Value(aval, node) for aval in avals]
        self.nodes.append(node)
        return node.outputs
