"""Jaxprs of one function, traced for several sizes of batch, as one flat graph.

A shape alone does not say which axis holds the examples: (2,) may be two examples or
two classes. But that axis is the one whose size differs between the traces.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from tff_xla.learning._federated import PyTree

Jaxpr = Any  # With or without constants.

# Primitives that only call a jaxpr.
_CALLS = {"closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
# JAX leaves these out wherever they would do nothing, which depends on the sizes.
OPTIONAL = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}


class MismatchError(ValueError):
    """The function does other operations for some sizes of batch."""


@dataclasses.dataclass(eq=False)
class Value:
    """A variable or a constant. Each tuple has an entry for each trace.

    The first two traces differ in the number of examples, and in nothing else.
    """

    avals: tuple[Any, ...]
    node: "Node | None" = None
    known: tuple[Any, ...] | None = None  # The values of a constant.
    var: core.Var | None = None  # Its name in the first trace, unless it is in a call.

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.avals[0], "shape", ())

    @property
    def dtype(self) -> Any:
        return self.avals[0].dtype

    @functools.cached_property
    def example_axes(self) -> tuple[int, ...]:
        return self._differing(self.avals[:2])

    @functools.cached_property
    def varying_axes(self) -> tuple[int, ...]:
        """Those of examples, and those such as the length of a text."""
        return self._differing(self.avals)

    def _differing(self, avals: Sequence[Any]) -> tuple[int, ...]:
        sizes = zip(*(getattr(aval, "shape", ()) for aval in avals), strict=True)
        return tuple(axis for axis, each in enumerate(sizes) if len(set(each)) > 1)


@dataclasses.dataclass(eq=False)
class Node:
    """An equation."""

    eqns: tuple[core.JaxprEqn, ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    inner: list["Graph"] = dataclasses.field(default_factory=list)  # Of a loop, say.

    @property
    def name(self) -> str:
        return self.eqns[0].primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.eqns[0].params


class Graph(NamedTuple):
    """The equations in their order, with each call replaced by what it calls."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]


def flattened(jaxprs: Sequence[Jaxpr]) -> Graph:
    """Returns the graph of jaxprs that differ only in sizes and constants."""
    variables = _zipped(_opened(x).invars for x in jaxprs)
    inputs = [Value(_avals(each)) for each in variables]
    nodes: list[Node] = []
    return Graph(inputs, nodes, _append(nodes, jaxprs, inputs, outermost=True))


def _append(
    nodes: list[Node], closed: Sequence[Jaxpr], inputs: list[Value], outermost: bool
) -> list[Value]:
    jaxprs = list(map(_opened, closed))
    env = dict(zip(jaxprs[0].invars, inputs, strict=True))
    constants = _zipped(getattr(x, "consts", ()) for x in closed)
    variables = _zipped(x.constvars for x in jaxprs)
    for each, known in zip(variables, constants, strict=True):
        env[each[0]] = Value(_avals(each), known=known)

    def read(atoms: tuple[Any, ...]) -> Value:
        literal = [isinstance(x, core.Literal) for x in atoms]
        if all(literal):
            return Value(_avals(atoms), known=tuple(x.val for x in atoms))
        if any(literal):
            raise MismatchError
        return env[atoms[0]]

    for eqns in _zipped(x.eqns for x in jaxprs):
        if len({eqn.primitive for eqn in eqns}) > 1:
            raise MismatchError
        node = Node(eqns, list(map(read, _zipped(eqn.invars for eqn in eqns))))
        if node.name in _CALLS:
            name = "call_jaxpr" if "call_jaxpr" in node.params else "jaxpr"
            called = [eqn.params[name] for eqn in eqns]
            node.outputs = _append(nodes, called, node.inputs, outermost=False)
        else:
            results = _zipped(eqn.outvars for eqn in eqns)
            node.outputs = [Value(_avals(each), node) for each in results]
            node.inner = list(map(flattened, _bodies(eqns)))
            nodes.append(node)
        for var, value in zip(eqns[0].outvars, node.outputs, strict=True):
            env[var] = value
            if outermost and not isinstance(var, core.DropVar):
                value.var = var
    return list(map(read, _zipped(x.outvars for x in jaxprs)))


def _bodies(eqns: tuple[core.JaxprEqn, ...]) -> list[tuple[Jaxpr, ...]]:
    """Returns the jaxprs of control flow, in a known order and with their constants."""
    if (name := eqns[0].primitive.name) == "cond":
        return _zipped(eqn.params["branches"] for eqn in eqns)
    keys = {"scan": ["jaxpr"], "while": ["cond_jaxpr", "body_jaxpr"]}.get(name, [])
    return [tuple(eqn.params[key] for eqn in eqns) for key in keys]


def _opened(jaxpr: Jaxpr) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def _zipped(lists: Iterable[Sequence[Any]]) -> list[tuple[Any, ...]]:
    lists = list(lists)
    if len(set(map(len, lists))) > 1:
        raise MismatchError
    return list(zip(*lists, strict=True))


def _avals(atoms: Sequence[Any]) -> tuple[Any, ...]:
    if len({getattr(x.aval, "ndim", 0) for x in atoms}) > 1:
        raise MismatchError
    return tuple(x.aval for x in atoms)


def ancestors(graph: Graph, values: Iterable[Value]) -> set[Value]:
    """Returns the values, and all those that they are computed from."""
    found = set(values)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def bind(primitive: core.Primitive, params: dict[str, Any], *args: Any) -> list[Any]:
    """Applies a primitive, and returns the list of its results."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


# The way from a result to a value that it is computed from: the primitives, each with
# the number of an operand. It is the same for all sizes, symbolic ones too.
Path = tuple[tuple[str, int], ...]


def step(path: Path, node: Node, operand: int) -> Path:
    """Returns the path to an operand of the node at `path`."""
    return path if node.name in OPTIONAL else (*path, (node.name, operand))


def source(value: Value) -> Value:
    """Returns the value before any `OPTIONAL` operations."""
    while value.node and value.node.name in OPTIONAL:
        value = value.node.inputs[0]
    return value


def follow(value: Value, path: Path) -> Value:
    """Returns the value at the end of a path."""
    for name, operand in path:
        node = source(value).node
        if node is None or node.name != name:
            raise MismatchError
        value = node.inputs[operand]
    return value


def run(fn: Callable[[], PyTree]) -> tuple[PyTree, PyTree, Callable[[Value], Any]]:
    """Returns `fn()`, the same as `Value`s, and a function that reads any `Value`."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    graph, jaxpr = flattened([closed]), _opened(closed)
    named = [x for node in graph.nodes for x in node.outputs if x.var is not None]
    # The calls are run as calls, so that they keep their own derivatives.
    wider = jaxpr.replace(
        outvars=[*jaxpr.outvars, *(x.var for x in named)],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    results = jax.core.eval_jaxpr(wider, closed.consts)
    env = dict(zip([*graph.outputs, *named], results, strict=True))

    def read(value: Value) -> Any:
        needed, missing = {value}, []
        for node in reversed(graph.nodes):
            if any(x in needed and x not in env for x in node.outputs):
                needed.update(node.inputs)
                missing.append(node)
        env.update({x: x.known[0] for x in needed if x.known})
        for node in reversed(missing):
            args = (env[x] for x in node.inputs)
            outputs = bind(node.eqns[0].primitive, node.params, *args)
            env.update(zip(node.outputs, outputs, strict=True))
        return env[value]

    own = results[: len(graph.outputs)]
    return like(shapes, own), like(shapes, graph.outputs), read


def like(tree: PyTree, leaves: Sequence[Any]) -> PyTree:
    """Returns the leaves in the structure of a pytree."""
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)
