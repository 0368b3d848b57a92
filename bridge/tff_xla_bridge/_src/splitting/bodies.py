"""The nodes of a graph or a function, in a form that can be edited.

What comes out is for the worker alone. A graph may name an output as a function does,
which the worker accepts and TensorFlow does not.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef

from tff_xla_bridge._src.data import graphs
from tff_xla_bridge._src.data.graphs import NodeDef

Functions = dict[str, FunctionDef]


class CannotSplitError(Exception):
    """The graph has a form that is not handled here."""


def node_of(tensor: str) -> str:
    """Returns the name of the node, or the argument, that an input refers to."""
    return tensor.lstrip("^").partition(":")[0]


def position_of(tensor: str) -> int:
    """Returns which tensor it is of a node that has one list of outputs."""
    last = tensor.rpartition(":")[2]
    return int(last) if ":" in tensor and last.isdigit() else 0


def data_inputs(node: NodeDef) -> list[str]:
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def callees(node: NodeDef, functions: Functions) -> list[str]:
    """Lists the functions that a node may call."""
    return [name for name in (node.op, *graphs.functions_of(node)) if name in functions]


def reachable(nodes: Iterable[NodeDef], functions: Functions) -> Functions:
    """Returns the functions that `nodes` may call, directly or not."""
    found: Functions = {}
    pending = list(nodes)
    while pending:
        for name in callees(pending.pop(), functions):
            if name not in found:
                found[name] = functions[name]
                pending += functions[name].node_def
    return found


def passes_any(function: FunctionDef, dtypes: Iterable[tf.DType]) -> bool:
    """Tells whether a function takes or gives a tensor of one of `dtypes`."""
    args = [*function.signature.input_arg, *function.signature.output_arg]
    return not {arg.type for arg in args}.isdisjoint(t.as_datatype_enum for t in dtypes)


class Body:
    """Nodes by name, and the tensors that are the results."""

    def __init__(
        self,
        nodes: Iterable[NodeDef],
        results: MutableMapping[str, str],
        functions: Functions,
    ) -> None:
        self.nodes = {node.name: copy.deepcopy(node) for node in nodes}
        self.results, self.functions = results, functions

    def inline(self, wanted: Callable[[FunctionDef], bool]) -> None:
        """Replaces each call of a function that is `wanted` by the function's nodes."""
        pending, renamed = list(self.nodes.values())[::-1], {}
        self.nodes = {}
        while pending:
            node = pending.pop()
            is_call = node.op.endswith("PartitionedCall")
            name = node.attr["f"].func.name if is_call else node.op
            if (function := self.functions.get(name)) is None or not wanted(function):
                self.nodes[node.name] = node
                continue
            pending += _inlined(node, function)[::-1]
            for i, output in enumerate(function.signature.output_arg):
                forms = [f":{i}", f":output:{i}" if is_call else f":{output.name}:0"]
                for form in forms + [""] * (i == 0):
                    renamed[node.name + form] = f"{node.name}/result/{i}:output:0"
        self.rename(renamed)

    def rename(self, renamed: dict[str, str]) -> None:
        """Makes all that read some tensors read others."""
        for node in self.nodes.values():
            node.input[:] = [renamed.get(tensor, tensor) for tensor in node.input]
        for key, tensor in list(self.results.items()):
            self.results[key] = renamed.get(tensor, tensor)

    def origin(self, tensor: str) -> str:
        """Looks through the ops that only pass a tensor on."""
        while (node := self.nodes.get(node_of(tensor))) and node.op.startswith(
            "Identity"
        ):
            tensor = node.input[position_of(tensor)]
        return tensor

    def ordered(self) -> list[NodeDef]:
        """Lists the nodes, each after its inputs, and else as the program has them."""
        done: dict[str, NodeDef] = {}
        stack = list(self.nodes)[::-1]
        while stack:
            node = self.nodes[stack[-1]]
            sources = map(node_of, node.input)
            if missing := [n for n in sources if n in self.nodes and n not in done]:
                stack += missing[::-1]
                if len(stack) > 64 * len(self.nodes):
                    raise CannotSplitError  # A loop of TensorFlow 1 is a cycle.
            else:
                done.setdefault(stack.pop(), node)
        return list(done.values())

    def write(self, target: MutableSequence[NodeDef]) -> None:
        """Replaces the nodes of a proto."""
        del target[:]
        target.extend(self.nodes.values())


def _inlined(call: NodeDef, function: FunctionDef) -> list[NodeDef]:
    """Returns the nodes for a call. The one with its name waits for its effects."""

    def inner(tensor: str) -> str:
        if tensor.startswith("^"):
            return f"^{call.name}/{tensor[1:]}"
        return f"{call.name}/{tensor}" + ("" if ":" in tensor else ":output:0")

    def identity(name: str, dtype: int, *inputs: str) -> NodeDef:
        node = NodeDef(name=f"{call.name}/{name}", op="Identity", input=inputs)
        node.attr["T"].type = dtype
        return node

    waits = [tensor for tensor in call.input if tensor.startswith("^")]
    signature = function.signature
    nodes = [
        identity(arg.name, arg.type, tensor, *waits)
        for arg, tensor in zip(signature.input_arg, call.input)
    ]
    for node in map(copy.deepcopy, function.node_def):
        node.name = f"{call.name}/{node.name}"
        node.input[:] = [*map(inner, node.input), *waits]
        nodes.append(node)
    effects = [inner(f"^{name}") for name in sorted(function.control_ret.values())]
    nodes.append(NodeDef(name=call.name, op="NoOp", input=effects + waits))
    for i, arg in enumerate(signature.output_arg):
        result = inner(function.ret[arg.name])
        nodes.append(identity(f"result/{i}", arg.type, result, f"^{call.name}"))
    return nodes
