"""Flattens TFF's types, and matches the elements of sequences with `tf.data`'s."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.proto.v0.computation_pb2 import TensorFlow

T = TypeVar("T")


def flat_types(type_spec: tff.Type) -> list[tff.Type]:
    """Lists the types in `type_spec` that are neither structs nor placed."""
    if isinstance(type_spec, tff.FederatedType):
        return flat_types(type_spec.member)
    if isinstance(type_spec, tff.StructType):
        return [t for field in type_spec for t in flat_types(field)]
    return [] if type_spec is None else [type_spec]


def bindings(binding: TensorFlow.Binding) -> list[tuple[str, bool]]:
    """Lists each flat value's tensor in a graph, and whether that is a live dataset."""
    kind = binding.WhichOneof("binding")
    if kind == "struct":
        return [pair for field in binding.struct.element for pair in bindings(field)]
    if kind == "sequence":
        variant = binding.sequence.variant_tensor_name
        return [(variant or binding.sequence.graph_def_tensor_name, bool(variant))]
    return [(binding.tensor.tensor_name, False)] if kind else []


def dtype_of(type_spec: tff.Type) -> tf.DType:
    """Returns TensorFlow's dtype for a tensor type."""
    return (
        tf.string if type_spec.dtype.type is np.str_ else tf.as_dtype(type_spec.dtype)
    )


class Element:
    """The type of a sequence's elements, and the two orders of its tensors.

    The worker lists them in the order of the fields. `tf.data` lists them by sorted
    name, even those of an `OrderedDict`.
    """

    def __init__(self, type_spec: tff.Type) -> None:
        specs = [tf.TensorSpec(t.shape, dtype_of(t)) for t in flat_types(type_spec)]
        self.structure = _nest(type_spec, iter(specs))
        self.order = tuple(_sorted(_nest(type_spec, iter(range(len(specs))))))
        self.specs = self.in_tf_order(specs)

    def in_tf_order(self, values: list[T]) -> list[T]:
        return [values[i] for i in self.order]

    def in_field_order(self, values: list[T]) -> list[T]:
        return [values[self.order.index(i)] for i in range(len(values))]


def _nest(type_spec: tff.Type, tensors: Iterator[object]) -> object:
    """Arranges `tensors` in the containers that native's datasets have."""
    if not isinstance(type_spec, tff.StructType):
        return next(tensors)
    fields = tff.structure.iter_elements(type_spec)
    items = [(name, _nest(field, tensors)) for name, field in fields]
    if items and all(name for name, _ in items):
        return collections.OrderedDict(items)
    return tuple(value for _, value in items)


def _sorted(nest: Any) -> list[int]:
    """Flattens as `tf.data` does."""
    if isinstance(nest, dict):
        nest = tuple(nest[name] for name in sorted(nest))
    if isinstance(nest, tuple):
        return [index for child in nest for index in _sorted(child)]
    return [nest]
