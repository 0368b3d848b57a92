"""Checks the argument of a call, and lists its atoms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.core.impl.executors import value_serialization

from tff_xla_bridge._src import elements, errors, tensors, wire
from tff_xla_bridge._src.data import shipping, tables


def to_atoms(value: Any, spec: Any) -> tuple[list[Any], int | None]:
    """Returns the atoms, and the number of clients if the argument has any.

    They are as in a message, except that a sequence is still a `shipping.Parcel`.
    """
    reader = _Reader()
    return ([] if spec is None else reader.read(value, spec)), reader.count


def check_can_cross(spec: Any) -> None:
    """Raises unless values of the type are tensors, and sequences of them."""
    for atom in elements.atom_types(spec):
        if not isinstance(atom, (tff.TensorType, tff.SequenceType)):
            raise errors.NeedsNativeError(f"a {atom} cannot cross to the worker")


class _Reader:
    def __init__(self) -> None:
        self.count: int | None = None

    def read(self, value: Any, spec: Any) -> list[Any]:
        if isinstance(value, tff.framework.Ingestable):
            raise errors.NeedsNativeError("its argument is a data descriptor")
        if isinstance(spec, tff.StructType):
            fields = zip(fields_of(value, spec, check_names=True), spec)
            return [atom for pair in fields for atom in self.read(*pair)]
        if not isinstance(spec, tff.FederatedType) or spec.all_equal:
            member = getattr(spec, "member", spec)
            return [column[0] for column in _split([value], member)]
        is_stack = isinstance(value, np.ndarray) and value.ndim > 0
        if not is_stack and not isinstance(value, (list, tuple)):
            raise TypeError(f"Expected a list for {spec}, got {type(value).__name__}.")
        if self.count not in (None, len(value)):
            raise ValueError(
                f"Conflicting cardinalities for CLIENTS: {len(value)} vs {self.count}"
            )
        self.count = len(value)
        columns = zip(_split(list(value), spec.member), elements.atom_types(spec))
        return [
            {"clients": wire.to_runs(c) if isinstance(t, tff.TensorType) else c}
            for c, t in columns
        ]


def _split(values: list[Any], spec: Any, in_sequence: bool = False) -> list[list[Any]]:
    """Returns each atom of an unplaced type, for all of `values`."""
    if isinstance(spec, tff.TensorType):
        convert = tensors.from_element if in_sequence else tensors.from_argument
        return [[convert(value, spec) for value in values]]
    if isinstance(spec, tff.SequenceType):
        return [_parcels(values, spec)]
    rows = [_by_name(v, spec) if in_sequence else fields_of(v, spec) for v in values]
    return [
        column
        for i, field in enumerate(spec)
        for column in _split([row[i] for row in rows], field, in_sequence)
    ]


def fields_of(value: Any, spec: Any, check_names: bool = False) -> Sequence[Any]:
    """Goes by position, as native does, which checks names only outside placements."""
    if type(value) not in (tuple, list):
        value = tff.structure.from_container(value)
        given, names = map(tff.structure.name_list_with_nones, (value, spec))
        if check_names and any(a not in (None, b) for a, b in zip(given, names)):
            raise TypeError(f"Expected a value of type {spec}, got the fields {given}.")
    if len(value) != len(spec):
        raise TypeError(f"Expected a value of type {spec}, got {len(value)} fields.")
    return value


def _by_name(value: Any, spec: Any) -> Sequence[Any]:
    if type(value) in (tuple, list):
        return fields_of(value, spec)
    if not isinstance(value, Mapping):
        struct = tff.structure.from_container(value)
        if not tff.structure.name_list(struct) or not tff.structure.name_list(spec):
            return fields_of(struct, spec)
        value = tff.structure.to_odict(struct)
    names = tff.structure.name_list_with_nones(spec)
    if len(value) != len(names) or set(value) != set(names):
        raise TypeError(f"Expected an element of {spec}, got the fields {list(value)}.")
    return [value[name] for name in names]


def _parcels(values: list[Any], spec: Any) -> list[shipping.Parcel]:
    element, parcels = elements.Element(spec.element), []
    checked = None
    for value in values:
        if isinstance(value, tf.data.Dataset):
            if not _same_spec(value.element_spec, checked):
                _check_dataset(value, spec)
                checked = value.element_spec
        elif isinstance(value, (list, tuple, np.ndarray)):
            columns = map(wire.to_runs, _split(list(value), spec.element, True))
            value = tables.Table(len(value), element.in_tf_order(list(columns)))
        else:
            raise TypeError(
                f"Expected a `tf.data.Dataset` or a list for {spec}, got "
                f"{type(value).__name__}."
            )
        parcels.append(shipping.Parcel(value, element))
    return parcels


def _same_spec(a: Any, b: Any) -> bool:
    """Is much faster than comparing TFF types, and than `TensorSpec`'s own `==`."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tf.TensorSpec):
        return bool(a.dtype == b.dtype and a.shape == b.shape)
    if isinstance(a, Mapping):
        return list(a) == list(b) and all(_same_spec(a[key], b[key]) for key in a)
    return isinstance(a, tuple) and len(a) == len(b) and all(map(_same_spec, a, b))


def _check_dataset(dataset: tf.data.Dataset, spec: Any) -> None:
    given = tff.types.tensorflow_to_type(dataset.element_spec)
    value_serialization._check_container_compat_with_tf_nest(given)
    if not spec.element.is_assignable_from(given):
        raise TypeError(f"Expected a dataset of {spec.element}, got one of {given}.")
