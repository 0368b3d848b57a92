"""Turns constants of a computation into arguments."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow
from tensorflow_federated.python.core.impl.compiler import building_blocks as blocks

from tff_xla_bridge._src.data import rereading
from tff_xla_bridge._src.data.graphs import NodeDef
from tff_xla_bridge._src.reusing import outlines
from tff_xla_bridge._src.reusing.outlines import Place
from tff_xla_bridge._src.splitting import bodies, signatures
from tff_xla_bridge._src.splitting.bodies import CannotSplitError


def lifted(proto: Computation, constants: dict[Place, np.ndarray]) -> Computation:
    """Returns a computation that takes the argument, and then each of `constants`."""
    proto, references = copy.deepcopy(proto), dict[Place, blocks.Reference]()
    for place, value in constants.items():
        type_spec = tff.TensorType(value.dtype, value.shape)
        references[place] = blocks.Reference(f"lifted_{len(references)}", type_spec)
    for number, part in enumerate(list(rereading.parts(proto))):
        own = {index: x for (n, index), x in references.items() if n == number}
        if own:
            part.CopyFrom(
                (own[0] if part.HasField("literal") else _closure(part, own)).proto
            )
    function = blocks.ComputationBuildingBlock.from_proto(proto)
    types = [function.type_signature.parameter]
    types += [x.type_signature for x in references.values()]
    whole = blocks.Reference("lifted_whole", tff.StructType(types))
    given = [blocks.Selection(whole, index=i) for i in range(len(types))]
    named = [(x.name, value) for x, value in zip(references.values(), given[1:])]
    result = blocks.Block(named, blocks.Call(function, given[0]))
    return blocks.Lambda(whole.name, whole.type_signature, result).proto


def _closure(
    local_comp: Computation, own: dict[int, blocks.Reference]
) -> blocks.Lambda:
    """Returns a lambda of the same type, which gives the graph its constants."""
    signature, body = tff.types.deserialize_type(local_comp.type), local_comp.tensorflow
    graph = GraphDef.FromString(body.graph_def.value)
    names = _open(graph, list(own))
    body.graph_def.value = graph.SerializeToString(deterministic=True)
    bindings = [TensorFlow.Binding(tensor={"tensor_name": f"{x}:0"}) for x in names]
    parts, name = list(own.values()), None
    if signature.parameter is not None:
        name = "lifted_argument"
        bindings.insert(0, copy.deepcopy(body.parameter))
        parts.insert(0, blocks.Reference(name, signature.parameter))
    body.parameter.CopyFrom(TensorFlow.Binding(struct={"element": bindings}))
    argument = blocks.Struct(parts)
    wider = tff.FunctionType(argument.type_signature, signature.result)
    local_comp.type.CopyFrom(tff.types.serialize_type(wider))
    call = blocks.Call(blocks.CompiledComputation(copy.deepcopy(local_comp)), argument)
    return blocks.Lambda(name, signature.parameter, call)


def _open(graph: GraphDef, indices: Sequence[int]) -> list[str]:
    """Makes a placeholder for each of these constants, and returns their names."""
    found = list(outlines.numbers_in(graph))
    names, inner, holders = list[str](), {}, set()
    for function, node, _ in map(found.__getitem__, indices):
        name, dtype = f"tff_xla_constant_{len(names)}", node.attr["dtype"].type
        placeholder = graph.node.add(name=name, op="Placeholder")
        placeholder.attr["dtype"].type = dtype
        placeholder.attr["shape"].shape.CopyFrom(node.attr["value"].tensor.tensor_shape)
        node.CopyFrom(NodeDef(name=node.name, op="Identity", input=[name, *node.input]))
        node.attr["T"].type = dtype
        names.append(name)
        if function:
            inner[name] = dtype
            holders.add(function)
    _pass_down(graph, inner, holders)
    return names


def _pass_down(graph: GraphDef, dtypes: dict[str, int], takers: set[str]) -> None:
    """Passes tensors, under their own names, to some functions and their callers."""
    functions = {f.signature.name: f for f in graph.library.function}
    used = bodies.reachable(graph.node, functions)
    owned = [("", node) for node in graph.node]
    owned += [(name, node) for name, f in used.items() for node in f.node_def]
    calls = [(name, node, bodies.callees(node, used)) for name, node in owned]
    calls = [call for call in calls if call[2]]
    count = 0
    while count < (count := len(takers)):
        for name, _, callees in calls:
            if takers.intersection(callees):  # All branches take the same arguments.
                takers.update(filter(None, [name, *callees]))
    is_body: dict[str, bool] = {}
    for _, node, callees in calls:
        if takers.intersection(callees):
            signatures.add_inputs(node, list(dtypes), list(dtypes.values()), used)
            for callee in callees:
                role = callee == signatures.loop_body(node)
                if is_body.setdefault(callee, role) != role:
                    raise CannotSplitError
    for name, role in is_body.items():
        signatures.add_arguments(used[name], dtypes, role)
    unused = [
        i for i, f in enumerate(graph.library.function) if f.signature.name not in used
    ]
    for index in reversed(unused):  # They may call those that have changed.
        del graph.library.function[index]
