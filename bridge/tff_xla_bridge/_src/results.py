"""Turns the worker's flat values into what native would return."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_xla_bridge._src import elements, wire
from tff_xla_bridge._src.data import graphs, tables
from tff_xla_bridge._src.data.sequences import UnreadSequence


def to_python(values: list[wire.Value], type_spec: tff.Type, count: int) -> object:
    """Returns the value of a type, in the containers that the type names."""
    value = _build(iter(values), type_spec, count)
    return tff.types.type_to_py_container(value, type_spec)


def members(value: Any, type_spec: tff.Type, count: int) -> list[Any]:
    """Lists each client's tensor or table, also if they all share one."""
    if not isinstance(value, dict) or "clients" not in value:
        return [value] * count
    is_tensor = isinstance(type_spec, tff.TensorType)
    return wire.from_runs(value["clients"]) if is_tensor else value["clients"]


def to_graph(table: wire.Message, element: elements.Element) -> bytes:
    """Returns the serialised dataset for a sequence from the worker."""
    ordered = tables.Table(table["length"], element.in_tf_order(table["columns"]))
    return graphs.serialize(tables.to_node(ordered, element.specs))


def _to_variant(sequence: Any, element: elements.Element) -> tf.Tensor:
    """A pipeline is copied, as on native, so its seeded shuffles start afresh."""
    if not isinstance(sequence, UnreadSequence):
        return graphs.load(to_graph(sequence, element))
    graph = sequence.graph()
    return graphs.load(graphs.serialize(graph.output, graph.library))


def _build(values: Iterator[Any], type_spec: tff.Type, count: int) -> object:
    if isinstance(type_spec, tff.TensorType):
        array = next(values)
        array.flags.writeable = False  # As native's. Clients may share one.
        return array if array.ndim else array[()]
    if isinstance(type_spec, tff.SequenceType):
        element = elements.Element(type_spec.element)
        variant = _to_variant(next(values), element)
        return tf.data.experimental.from_variant(variant, element.structure)
    if isinstance(type_spec, tff.StructType):
        fields = tff.structure.iter_elements(type_spec)
        return tff.structure.Struct([(k, _build(values, t, count)) for k, t in fields])
    if type_spec.all_equal:
        return _build(values, type_spec.member, count)
    types = elements.flat_types(type_spec)
    columns = [members(next(values), t, count) for t in types]
    clients = ([column[i] for column in columns] for i in range(count))
    return [_build(iter(client), type_spec.member, count) for client in clients]
