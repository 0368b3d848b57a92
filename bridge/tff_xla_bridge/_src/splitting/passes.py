"""Finds the passes of a local computation over its datasets, and cuts them out."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow

from tff_xla_bridge._src import elements
from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import Node, NodeDef
from tff_xla_bridge._src.data.sequences import Passes
from tff_xla_bridge._src.splitting import bodies, strings
from tff_xla_bridge._src.splitting.bodies import CannotSplitError
from tff_xla_bridge._src.splitting.constants import Constants

_READ_ONCE = {"DatasetToSingleElement", "MakeIterator", "ReduceDataset"}


@dataclasses.dataclass(frozen=True)
class Split:
    """`rest` takes the flat parameters, with its passes for each sequence."""

    rest: Computation
    passes: dict[int, Passes]  # By the position of the flat parameter.
    types: dict[int, list[tff.Type]]  # Of the sequences that those give.


@dataclasses.dataclass(frozen=True)
class _End:
    """Where a pipeline that depends only on the dataset is first used otherwise."""

    user: NodeDef
    position: int  # Among its inputs.
    dataset: Node
    specs: graphs.Specs


def split(proto: Computation, key: str) -> Split:
    """Splits a local computation that returns no sequence, or raises."""
    signature, original = tff.types.deserialize_type(proto.type), proto.tensorflow
    graph = tf.compat.v1.GraphDef.FromString(original.graph_def.value)
    _prefix_functions(graph, f"k{key[:12]}")
    functions = {f.signature.name: f for f in graph.library.function}
    results = dict(enumerate(name for name, _ in elements.bindings(original.result)))
    body = bodies.Body(graph.node, {str(i): x for i, x in results.items()}, functions)
    body.inline(lambda function: bodies.passes_any(function, [tf.variant]))
    finder = _Finder(body)
    names: list[str] = []
    parameters, passes, types = [], {}, {}
    flat = zip(
        elements.bindings(original.parameter), elements.flat_types(signature.parameter)
    )
    for position, ((name, is_live), type_spec) in enumerate(flat):
        if not isinstance(type_spec, tff.SequenceType):
            names.append(name)
            parameters.append(type_spec)
            continue
        if not is_live:
            raise CannotSplitError
        source = Node(NodeDef())
        specs = elements.Element(type_spec.element).specs
        outputs, made = [], []
        for end in finder.ends(bodies.node_of(name), source, specs):
            dataset, numeric = strings.to_numbers(
                body, end.user, end.dataset, end.specs, finder.constants
            )
            given = NodeDef(name=f"pass/{len(names)}", op="Placeholder")
            body.nodes[given.name] = given
            end.user.input[end.position] = given.name
            names.append(given.name)
            outputs.append(dataset)
            made.append(tff.SequenceType(tff.types.tensorflow_to_type(tuple(numeric))))
        nodes = (node.proto for x in outputs for node in graphs.ancestors(x))
        library = graphs.Library(function=bodies.reachable(nodes, functions).values())
        kinds = [elements.Element(t.element) for t in made]
        passes[position] = Passes(key, source, outputs, kinds, library)
        types[position] = made
        parameters += made
        finder.forget(bodies.node_of(name))
    rest = TensorFlow(
        initialize_op=original.initialize_op,
        session_token_tensor_name=original.session_token_tensor_name,
        parameter=_struct(names),
        result=_struct([body.results[str(i)] for i in results]),
    )
    library = graphs.Library(function=functions.values())
    graph = tf.compat.v1.GraphDef(node=body.nodes.values(), library=library)
    rest.graph_def.value = graph.SerializeToString(deterministic=True)
    rest_type = tff.FunctionType(tff.StructType(parameters), signature.result)
    rest_proto = Computation(type=tff.types.serialize_type(rest_type), tensorflow=rest)
    return Split(rest_proto, passes, types)


def _struct(names: list[str]) -> TensorFlow.Binding:
    """The worker takes a binding for its flat names alone."""
    return TensorFlow.Binding(
        struct={"element": [{"tensor": {"tensor_name": name}} for name in names]}
    )


def _prefix_functions(graph: tf.compat.v1.GraphDef, prefix: str) -> None:
    """Keeps their names apart from those in the pipelines that they will join."""
    names = {function.signature.name for function in graph.library.function}
    for node in graphs.all_nodes(graph):
        node.op = prefix + node.op if node.op in names else node.op
        for reference in graphs.references(node):
            reference.name = prefix + reference.name
    for function in graph.library.function:
        function.signature.name = prefix + function.signature.name


class _Finder:
    """Follows a dataset through the stages whose other inputs are constant."""

    def __init__(self, body: bodies.Body) -> None:
        self._body, self.constants = body, Constants(body)
        self._order = {node.name: i for i, node in enumerate(body.ordered())}
        self._users = collections.defaultdict[str, list[tuple[NodeDef, int]]](list)
        for node in body.nodes.values():
            if not node.op.startswith("Identity"):
                for position, tensor in enumerate(bodies.data_inputs(node)):
                    source = bodies.node_of(body.origin(tensor))
                    self._users[source].append((node, position))
        self._moved: list[str] = []

    def ends(self, name: str, source: Node, specs: graphs.Specs) -> list[_End]:
        """Lists the passes over a parameter, in the order in which they are made."""
        ends = list(self._ends(name, source, specs))
        return sorted(ends, key=lambda end: self._order[self._reader(end.user).name])

    def forget(self, name: str) -> None:
        """Leaves nothing of a parameter and its stages but the order of effects."""
        gone = {name, *self._moved}
        for node in self._body.ordered():
            sources = set(map(bodies.node_of, bodies.data_inputs(node)))
            if node.op == "Identity" and sources & gone:
                gone.add(node.name)
            elif node.name not in gone and sources & gone:
                raise CannotSplitError
        for node in map(self._body.nodes.__getitem__, gone):
            waits = [tensor for tensor in node.input if tensor.startswith("^")]
            node.CopyFrom(NodeDef(name=node.name, op="NoOp", input=waits))

    def _ends(self, name: str, dataset: Node, specs: graphs.Specs) -> Iterator[_End]:
        for user, position in self._users[name]:
            if stage := self._stage(user, position, dataset):
                self._moved.append(user.name)
                yield from self._ends(user.name, stage, graphs.specs_of(stage))
            else:
                yield _End(user, position, dataset, specs)

    def _stage(self, node: NodeDef, position: int, dataset: Node) -> Node | None:
        """Returns the node as a stage on `dataset`, if it can run ahead of the call."""
        if node.op != "ZipDataset" and (position or node.op not in ops.UNARY):
            return None
        inputs = [
            dataset if i == position else self.constants(tensor)
            for i, tensor in enumerate(bodies.data_inputs(node))
        ]
        if node.op in graphs.RESOURCES:
            index, op = graphs.RESOURCES[node.op]
            inputs[index] = Node(NodeDef(op=op))
        known = [x for x in inputs if x is not None]
        if len(known) < len(inputs) or not strings.is_pure(node, self._body.functions):
            return None
        return Node(NodeDef(op=node.op, attr=node.attr), tuple(known))

    def _reader(self, node: NodeDef) -> NodeDef:
        """Returns the node that makes the one pass through `node`, or raises."""
        while node.op not in _READ_ONCE:
            passes_on = node.op in ops.UNARY or node.op == "ZipDataset"
            users = self._users[node.name]
            if not passes_on or node.op == "RepeatDataset" or len(users) != 1:
                raise CannotSplitError
            node = users[0][0]
        return node
