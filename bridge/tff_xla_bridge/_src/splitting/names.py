"""Cuts a client's name, or any other tensor of strings, out of a local computation.

The *front* does all the work on those strings, in TensorFlow. It gives numbers, and the
datasets that it opens by name, to the *rest*, which can then be compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow
from tensorflow_federated.python.core.impl.compiler import building_blocks as blocks

from tff_xla_bridge._src import elements, wire
from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import NodeDef
from tff_xla_bridge._src.splitting import bodies, hoisting, signatures
from tff_xla_bridge._src.splitting.bodies import Body, CannotSplitError

START = "tff_xla_front/start"  # The `initialize_op` of a front.
_CHECKS = "tff_xla_front/checks"

Typed = dict[str, tff.Type]  # By the name of a tensor.


class FrontError(Exception):
    """A front has failed. The original may not, since it can skip some of that work."""


def are_at_clients(type_spec: tff.Type | None) -> bool:
    """Tells whether the type has a tensor of strings for each client."""
    if isinstance(type_spec, tff.StructType):
        return any(map(are_at_clients, type_spec))
    is_placed = isinstance(type_spec, tff.FederatedType) and not type_spec.all_equal
    return is_placed and any(_kind(t) == "U" for t in elements.flat_types(type_spec))


def cut(proto: Computation) -> Computation:
    """Returns a lambda that calls the front and then the rest, or raises."""
    signature, original = tff.types.deserialize_type(proto.type), proto.tensorflow
    given = _bound(original.parameter, signature.parameter)
    wanted = _bound(original.result, signature.result)
    text = {bodies.node_of(x) for x, t in given if _kind(t) == "U"}
    if not text or not all(_kind(t) for _, t in wanted):
        raise CannotSplitError
    graph = GraphDef.FromString(original.graph_def.value)
    functions = {f.signature.name: f for f in graph.library.function}
    body = Body(graph.node, {str(i): x for i, (x, _) in enumerate(wanted)}, functions)
    # Not floats, or the training could be taken for work on the strings.
    known = {bodies.node_of(x) for x, t in given if _kind(t) in ("b", "i", "u")}
    part = hoisting.Partition(body, known, text, {})
    results = list(zip(body.results.values(), (t for _, t in wanted)))

    nodes = part.front()
    crossing = _types(body, nodes, part.crossing(), graph)
    # Nothing is gained if the rest has neither floats nor datasets to work on.
    if all(_kind(t) in ("U", "b", "i", "u") for _, t in [*given, *crossing.items()]):
        raise CannotSplitError
    made = {x: t for x, t in results if bodies.node_of(x) in part.moved} | crossing
    names = {node.name for node in nodes}
    taken = {x: t for x, t in given if bodies.node_of(x) in names}
    front = TensorFlow(initialize_op=START)
    front.graph_def.type_url = wire.KEPT
    ends = _finish(nodes, list(made), part)
    front_block = _block(
        front, nodes, body, graph, taken, dict(zip(ends, made.values()))
    )

    passed: Typed = {}
    for tensor, type_spec in crossing.items():
        placeholder = NodeDef(name=f"tff_xla_front/{len(passed)}", op="Placeholder")
        placeholder.attr["dtype"].type = part.dtype(tensor)
        body.nodes[placeholder.name] = placeholder
        passed[f"{placeholder.name}:0"] = type_spec
    part.remove(dict(zip(crossing, passed)))
    kept = {x: t for x, t in given if bodies.node_of(x) not in text}
    left = {x: t for x, t in results if x not in made}
    if not left:
        raise CannotSplitError
    rest = TensorFlow()
    rest.CopyFrom(original)
    rest_block = _block(
        rest, list(body.nodes.values()), body, graph, kept | passed, left
    )

    whole = blocks.Reference("named_whole", signature.parameter)
    first = blocks.Reference("named_front", front_block.type_signature.result)
    second = blocks.Reference("named_rest", rest_block.type_signature.result)
    values = dict(zip((x for x, _ in given), flat_parts(whole)))
    outputs = dict(zip([*made, *left], [*flat_parts(first), *flat_parts(second)]))
    arguments = [*map(values.get, kept), *map(outputs.get, crossing)]
    steps = [
        (
            first.name,
            blocks.Call(front_block, blocks.Struct([values[x] for x in taken])),
        ),
        (second.name, blocks.Call(rest_block, blocks.Struct(arguments))),
    ]
    result = _nested(signature.result, (outputs[x] for x, _ in results))
    return blocks.Lambda(
        whole.name, signature.parameter, blocks.Block(steps, result)
    ).proto


def as_front(run: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that runs a front, and raises `FrontError` if that fails."""

    def guarded(*args: Any) -> Any:
        try:
            return run(*args)
        except tf.errors.OpError as error:
            raise FrontError from error

    return guarded


def flat_parts(value: blocks.ComputationBuildingBlock) -> Iterator[Any]:
    """Yields a selection of each flat value."""
    if not isinstance(value.type_signature, tff.StructType):
        yield value
        return
    for index in range(len(value.type_signature)):
        yield from flat_parts(blocks.Selection(value, index=index))


def _nested(type_spec: tff.Type, flat: Iterator[Any]) -> Any:
    if not isinstance(type_spec, tff.StructType):
        return next(flat)
    fields = tff.structure.iter_elements(type_spec)
    return blocks.Struct([(name, _nested(field, flat)) for name, field in fields])


def _kind(type_spec: tff.Type) -> str:
    """Returns NumPy's letter for a tensor's dtype, and no letter for a sequence."""
    return type_spec.dtype.kind if isinstance(type_spec, tff.TensorType) else ""


def _bound(
    binding: TensorFlow.Binding, type_spec: tff.Type
) -> list[tuple[str, tff.Type]]:
    bound = list(zip(elements.bindings(binding), elements.flat_types(type_spec)))
    if any(not (_kind(t) or is_live) for (_, is_live), t in bound):
        raise CannotSplitError
    return [(name, t) for (name, _), t in bound]


def _finish(
    nodes: list[NodeDef], tensors: list[str], part: hoisting.Partition
) -> list[str]:
    """Adds to the front what fills its tables, and results that wait for its checks."""
    fills = [f"^{x.name}" for x in nodes if x.op.startswith(ops.FILLS)]
    checks = [f"^{x.name}" for x in nodes if x.op in ops.MAY_CHECK]
    nodes.append(NodeDef(name=START, op="NoOp", input=fills))
    nodes.append(NodeDef(name=_CHECKS, op="NoOp", input=checks))
    for number, tensor in enumerate(tensors):
        name = f"tff_xla_front/{number}"
        nodes.append(NodeDef(name=name, op="Identity", input=[tensor, f"^{_CHECKS}"]))
        nodes[-1].attr["T"].type = part.dtype(tensor)
    return [f"tff_xla_front/{number}:0" for number in range(len(tensors))]


def _types(
    body: Body, nodes: list[NodeDef], tensors: list[str], like: GraphDef
) -> Typed:
    """Has TensorFlow work out the types of the tensors that the front gives."""
    graph, names = _graph(nodes, body, like, tensors)
    with tf.Graph().as_default():
        found = tf.graph_util.import_graph_def(graph, None, names) or []
    types = {}
    for name, tensor in zip(tensors, found):
        if tensor.dtype == tf.variant:
            maker = body.nodes[bodies.node_of(body.origin(name))]
            specs = graphs.specs_of(graphs.Node(maker))
            if any(spec.dtype in (tf.variant, tf.resource) for spec in specs):
                raise CannotSplitError
            types[name] = tff.SequenceType(tff.types.tensorflow_to_type(tuple(specs)))
        elif tensor.dtype in (tf.string, tf.resource):
            raise CannotSplitError
        else:
            types[name] = tff.types.tensorflow_to_type(
                tf.TensorSpec.from_tensor(tensor)
            )
    return types


def _graph(
    nodes: list[NodeDef], body: Body, like: GraphDef, tensors: Sequence[str]
) -> tuple[GraphDef, list[str]]:
    """Returns a graph that TensorFlow accepts, and its names for some tensors."""
    by_name = {node.name: node for node in nodes}

    def flat(tensor: str) -> str:
        if tensor.count(":") < 2:
            return tensor if ":" in tensor or tensor[0] == "^" else f"{tensor}:0"
        node = by_name[bodies.node_of(tensor)]
        return f"{node.name}:{signatures.output(node, tensor, body.functions)[0]}"

    library = graphs.Library(function=bodies.reachable(nodes, body.functions).values())
    graph = GraphDef(node=nodes, library=library, versions=like.versions)
    for node in graph.node:
        node.input[:] = list(map(flat, node.input))
        node.attr.pop("_class", None)  # It names other nodes.
    return graph, list(map(flat, tensors))


def _block(
    local: TensorFlow,
    nodes: list[NodeDef],
    body: Body,
    like: GraphDef,
    parameters: Typed,
    results: Typed,
) -> blocks.CompiledComputation:
    """Completes a local computation, from flat values to flat values."""
    graph, names = _graph(nodes, body, like, list(results))
    local.graph_def.value = graph.SerializeToString(deterministic=True)
    local.parameter.CopyFrom(_binding(list(parameters), list(parameters.values())))
    local.result.CopyFrom(_binding(names, list(results.values())))
    types = (tff.StructType(list(x.values())) for x in (parameters, results))
    signature = tff.types.serialize_type(tff.FunctionType(*types))
    return blocks.CompiledComputation(Computation(type=signature, tensorflow=local))


def _binding(names: list[str], types: list[tff.Type]) -> TensorFlow.Binding:
    parts = [
        {"tensor": {"tensor_name": name}}
        if _kind(type_spec)
        else {"sequence": {"variant_tensor_name": name}}
        for name, type_spec in zip(names, types)
    ]
    return TensorFlow.Binding(struct={"element": parts})
