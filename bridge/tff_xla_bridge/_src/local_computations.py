"""Runs a local computation in this process's TensorFlow, as native would."""

from __future__ import annotations

import uuid
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow_federated.proto.v0.computation_pb2 import Computation, TensorFlow

from tff_xla_bridge._src import elements, results, wire
from tff_xla_bridge._src.cancellation import CancelToken
from tff_xla_bridge._src.data import graphs
from tff_xla_bridge._src.data.encoding import FlatValue
from tff_xla_bridge._src.data.reading import UnreadSequence

_CONFIG = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, allow_soft_placement=True)


class LocalComputation:
    """A TensorFlow graph. Datasets go in and come out serialised."""

    def __init__(self, serialized: bytes) -> None:
        proto = Computation.FromString(serialized)
        signature, body = tff.types.deserialize_type(proto.type), proto.tensorflow
        self._parameters = elements.flat_types(signature.parameter)
        self._results = elements.flat_types(signature.result)
        self._graph, graph_def = tf.Graph(), GraphDef()
        body.graph_def.Unpack(graph_def)
        with self._graph.as_default():
            self._inputs, self._outputs = _import(graph_def, body)
        self._initialize = body.initialize_op and f"local/{body.initialize_op}"
        token = body.session_token_tensor_name
        self._session_token = [f"local/{token}"] if token else []
        # A session keeps its tables, and the place of each seeded random op.
        self._reusable = not any(map(_keeps_state, graphs.all_nodes(graph_def)))
        self._idle: list[tf.compat.v1.Session] = []

    def answer(
        self, request: wire.Message, token: CancelToken, threads: int
    ) -> list[FlatValue]:
        """Runs once for each client of the request, or just once if it has no count."""
        count = request["count"]
        calls = 1 if count is None else count
        columns = [
            _to_inputs(results.members(value, type_spec, calls), type_spec)
            for value, type_spec in zip(request["atoms"], self._parameters)
        ]
        inputs = [[column[i] for column in columns] for i in range(calls)]
        rows = token.map(self._run, inputs, threads)
        return [
            _to_flat_value([row[i] for row in rows], type_spec, count is not None)
            for i, type_spec in enumerate(self._results)
        ]

    def _run(self, values: list[np.ndarray]) -> list[object]:
        feed_dict: dict[str, object] = dict(zip(self._inputs, values))
        feed_dict.update(dict.fromkeys(self._session_token, uuid.uuid4().hex))
        try:  # Calls that run at once cannot share variables.
            session = self._idle.pop()
        except IndexError:
            session = tf.compat.v1.Session(graph=self._graph, config=_CONFIG)
        if self._initialize:
            session.run(self._initialize, feed_dict)
        fetched = session.run(self._outputs, feed_dict)
        if self._reusable:
            self._idle.append(session)
        else:
            session.close()
        return fetched


def _keeps_state(node: graphs.NodeDef) -> bool:
    if "seed" in node.attr:
        return bool(node.attr["seed"].i or node.attr["seed2"].i)
    return "Table" in node.op


def _bindings(binding: TensorFlow.Binding) -> list[tuple[str, bool]]:
    """Lists each tensor's name, and whether it is a live dataset."""
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [pair for field in binding.struct.element for pair in _bindings(field)]
    if kind == "sequence":
        variant = binding.sequence.variant_tensor_name
        return [(variant or binding.sequence.graph_def_tensor_name, bool(variant))]
    return [(binding.tensor.tensor_name, False)] if kind else []


def _import(graph_def: GraphDef, body: TensorFlow) -> tuple[list[str], list[tf.Tensor]]:
    """Imports into the default graph, and returns the inputs and the outputs."""
    inputs, datasets = [], {}
    for name, is_dataset in _bindings(body.parameter):
        if is_dataset:
            serialized = tf.compat.v1.placeholder(tf.string, [])
            datasets[name] = tf.raw_ops.DatasetFromGraph(graph_def=serialized)
        inputs.append(serialized.name if is_dataset else f"local/{name}")
    outputs = _bindings(body.result)
    tensors = tf.graph_util.import_graph_def(
        graph_def, datasets, [name for name, _ in outputs], name="local"
    )
    fetches = [
        graphs.of_variant(tensor) if is_dataset else tensor
        for tensor, (_, is_dataset) in zip(tensors or [], outputs)
    ]
    return inputs, fetches


def _to_inputs(members: list[Any], type_spec: tff.Type) -> list[np.ndarray]:
    if isinstance(type_spec, tff.TensorType):
        return members
    element = elements.Element(type_spec.element)
    return [np.array(results.to_graph(table, element), object) for table in members]


def _to_flat_value(
    values: list[object], type_spec: tff.Type, per_client: bool
) -> FlatValue:
    if isinstance(type_spec, tff.SequenceType):
        element = elements.Element(type_spec.element)
        sequences = [UnreadSequence(graph, element) for graph in values]
        return {"clients": sequences} if per_client else sequences[0]
    dtype = elements.dtype_of(type_spec).as_numpy_dtype
    arrays = [np.asarray(value, dtype) for value in values]
    return {"clients": wire.to_runs(arrays)} if per_client else arrays[0]
