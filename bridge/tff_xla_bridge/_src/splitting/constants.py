"""The tensors and tables of a graph that are the same in every call."""

from __future__ import annotations

import copy
import functools

import tensorflow as tf

from tff_xla_bridge._src.data import graphs, ops
from tff_xla_bridge._src.data.graphs import Node, NodeDef
from tff_xla_bridge._src.splitting import bodies


class Constants:
    """Turns such a tensor into a node that a pipeline can hold."""

    def __init__(self, body: bodies.Body) -> None:
        self._body = body
        self._node = functools.cache(self._make)

    def __call__(self, tensor: str) -> Node | None:
        """Returns the node for a tensor, or `None` if it may vary."""
        tensor = self._body.origin(tensor)
        return (
            None if bodies.position_of(tensor) else self._node(bodies.node_of(tensor))
        )

    def _make(self, name: str) -> Node | None:
        node = self._body.nodes[name]
        if node.op == "Const":
            return Node(node)
        if node.op == "HashTableV2":
            return self._table(node)
        if node.op == "RewriteDataset":  # `enumerate` zips with such a range.
            return self(node.input[0])
        is_range = node.op == "RangeDataset"
        if not is_range and not _is_foldable(node):
            return None
        inputs = [self(tensor) for tensor in bodies.data_inputs(node)]
        known = [x for x in inputs if x is not None and x.op == "Const"]
        if len(known) < len(inputs):
            return None
        return Node(node, tuple(known)) if is_range else _fold(Node(node, tuple(known)))

    def _table(self, node: NodeDef) -> Node | None:
        fills = [
            other
            for other in self._body.nodes.values()
            if other.op.startswith(ops.FILLS)
            and bodies.node_of(self._body.origin(other.input[0])) == node.name
        ]
        contents = [self(x) for fill in fills for x in bodies.data_inputs(fill)[1:]]
        known = [x for x in contents if x is not None]
        if len(fills) != 1 or len(known) < len(contents):
            return None
        table = Node(copy.deepcopy(node))
        graphs.unshare(table.proto)
        filled = NodeDef(op="Identity")
        filled.attr["T"].type = tf.resource.as_datatype_enum
        return Node(filled, (table,), (Node(fills[0], (table, *known)),))


def _is_foldable(node: NodeDef) -> bool:
    definition = ops.definition(node.op)
    return (
        definition is not None
        and not definition.is_stateful
        and ops.is_repeatable(node.op)
        and not node.op.startswith(("Placeholder", "Dummy"))
        and "Dataset" not in node.op
        and len(definition.output_arg) == 1
        and not graphs.functions_of(node)
    )


def _fold(node: Node) -> Node | None:
    graph_def = tf.compat.v1.GraphDef.FromString(graphs.serialize(node))
    del graph_def.node[-1]  # It returns a dataset.
    with tf.Graph().as_default():
        name = f"{graph_def.node[-1].name}:0"
        [tensor] = tf.graph_util.import_graph_def(graph_def, None, [name])
        if tensor.dtype in (tf.variant, tf.resource):
            return None
        with tf.compat.v1.Session(config=graphs.SESSION) as session:
            value = tf.make_tensor_proto(session.run(tensor), tensor.dtype)
    proto = NodeDef(op="Const")
    proto.attr["dtype"].type = value.dtype
    proto.attr["value"].tensor.CopyFrom(value)
    return Node(proto)
