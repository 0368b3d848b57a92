"""What is left of a computation without its names and its constant numbers."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterator, MutableSequence

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.tensor_pb2 import TensorProto
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow
from tensorflow_federated.python.core.impl.compiler import array as tff_arrays

from tff_xla_bridge._src.data import graphs, rereading
from tff_xla_bridge._src.data.graphs import NodeDef
from tff_xla_bridge._src.splitting import bodies

# Where a constant is: the number of its part of the computation, and its own in there.
Place = tuple[int, int]

_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for no name.
_NUMBERS = {
    dtype.as_datatype_enum
    for dtype in (tf.bool, tf.int32, tf.int64, tf.float16, tf.float32, tf.float64)
}


@dataclasses.dataclass(frozen=True)
class Outline:
    """Computations with one `digest` differ only in the values of their `constants`."""

    digest: bytes
    constants: dict[Place, np.ndarray]
    seeds: frozenset[Place]  # Those that are the seed of a stateless random op.

    def differences(self, other: Outline) -> set[Place]:
        """Returns the places at which an outline of this digest has other bits."""
        return {
            place
            for place, value in self.constants.items()
            if value.tobytes() != other.constants[place].tobytes()
        }


def outline(proto: Computation) -> Outline:
    """Returns the outline of a computation."""
    proto, constants, seeds = copy.deepcopy(proto), {}, set()
    for number, part in enumerate(rereading.parts(proto)):
        if part.HasField("literal"):
            value = np.asarray(tff_arrays.from_proto(part.literal.value))
            if value.dtype.kind in "biuf":
                constants[number, 0] = value
                part.literal.ClearField("value")  # Its type remains.
        elif part.HasField("tensorflow"):
            graph = GraphDef.FromString(part.tensorflow.graph_def.value)
            for index, (_, node, is_seed) in enumerate(numbers_in(graph)):
                tensor = node.attr["value"].tensor
                constants[number, index] = tf.make_ndarray(tensor)
                seeds.update([(number, index)] * is_seed)
                blank = {"dtype": tensor.dtype, "tensor_shape": tensor.tensor_shape}
                tensor.CopyFrom(TensorProto(**blank))
            _replace_by_digest(part.tensorflow, graph)
    digest = hashlib.sha256(proto.SerializeToString(deterministic=True)).digest()
    return Outline(digest, constants, frozenset(seeds))


def numbers_in(graph: GraphDef) -> Iterator[tuple[str | None, NodeDef, bool]]:
    """Yields each `Const` of numbers, its function's name, and whether it is a seed."""
    named = [(f.signature.name, f.node_def) for f in _functions_in(graph)]
    for name, nodes in [(None, graph.node), *named]:
        readers = (n for n in nodes if n.op.startswith("StatelessRandomGetKey"))
        seeds = {bodies.node_of(node.input[0]) for node in readers}
        for node in nodes:
            if node.op == "Const" and node.attr["dtype"].type in _NUMBERS:
                yield name, node, node.name in seeds


def _functions_in(graph: GraphDef) -> list[FunctionDef]:
    """Lists them in an order that their use decides, since the library's varies."""
    functions = {f.signature.name: f for f in graph.library.function}
    return list(bodies.reachable(graph.node, functions).values())


def _replace_by_digest(body: TensorFlow, graph: GraphDef) -> None:
    """Numbers the graph's names in the order of their use, and hashes it."""
    numbers: dict[str, str] = {}

    def number(name: str) -> str:
        # One table serves all kinds of name, since a resource may be named by its node.
        return numbers.setdefault(name, str(len(numbers)))

    def tensor(name: str) -> str:
        node = bodies.node_of(name)
        return name.replace(node, number(node), 1)

    functions = _functions_in(graph)
    names = {function.signature.name for function in functions}
    digest = hashlib.sha256()

    def add(nodes: MutableSequence[NodeDef]) -> None:
        for node in nodes:
            node.name = number(node.name)
        for node in nodes:
            node.op = number(node.op) if node.op in names else node.op
            _anonymise(node, number, tensor)

    add(graph.node)
    for function in functions:
        signature = function.signature
        signature.name = number(signature.name)
        for arg in signature.input_arg:
            arg.name = number(arg.name)
        add(function.node_def)
        for arg in signature.output_arg:
            function.ret[arg.name] = tensor(function.ret[arg.name])
        signature.control_output[:] = sorted(map(number, function.control_ret.values()))
        for field in "control_ret", "attr", "arg_attr":  # The last two are only hints.
            function.ClearField(field)
        digest.update(
            hashlib.sha256(function.SerializeToString(deterministic=True)).digest()
        )
    graph.library.ClearField("function")
    graph.ClearField("debug_info")
    digest.update(graph.SerializeToString(deterministic=True))
    body.graph_def.value = digest.digest()
    body.ClearField("cache_key")
    body.initialize_op = body.initialize_op and number(body.initialize_op)
    if body.session_token_tensor_name:
        body.session_token_tensor_name = tensor(body.session_token_tensor_name)
    _rename(body.parameter, tensor)
    _rename(body.result, tensor)


def _anonymise(
    node: NodeDef, number: Callable[[str], str], tensor: Callable[[str], str]
) -> None:
    inputs = list(map(tensor, node.input))
    count = sum(name[0] != "^" for name in inputs)
    node.input[:] = inputs[:count] + sorted(inputs[count:])  # They come from a set.
    node.ClearField("experimental_debug_info")
    for key in [key for key in node.attr if key[0] == "_" or key == "metadata"]:
        del node.attr[key]
    for key in "shared_name", "debug_name":
        if key in node.attr and (name := node.attr[key].s) not in (b"", _ANONYMOUS):
            node.attr[key].s = number(name.decode(errors="surrogateescape")).encode()
    for reference in graphs.references(node):
        reference.name = number(reference.name)


def _rename(binding: TensorFlow.Binding, tensor: Callable[[str], str]) -> None:
    for element in binding.struct.element:
        _rename(element, tensor)
    for holder in binding.tensor, binding.sequence:
        for field, name in holder.ListFields():
            setattr(holder, field.name, tensor(name))
