"""Checks the argument of a call, and lists its flat values.

It accepts what native does, and refuses the same mistakes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.core.impl.compiler import array as tff_arrays
from tensorflow_federated.python.core.impl.executors import value_serialization

from tff_xla_bridge._src import elements, errors, wire
from tff_xla_bridge._src.data import tables
from tff_xla_bridge._src.data.encoding import FlatValue
from tff_xla_bridge._src.data.sequences import UnreadSequence


def flatten(value: object, type_spec: tff.Type) -> tuple[list[FlatValue], int | None]:
    """Returns the flat values, and the number of clients if the argument has any."""
    reader = _Reader()
    return ([] if type_spec is None else reader.read(value, type_spec)), reader.count


def check_can_be_sent(type_spec: tff.Type | None) -> None:
    """Raises unless values of the type are tensors, and sequences of them."""
    for part in elements.flat_types(type_spec):
        if not isinstance(part, (tff.TensorType, tff.SequenceType)):
            raise errors.NeedsNativeError(
                f"a {part} cannot cross to the worker; use it inside the computation"
            )


class _Reader:
    """Walks the structs and placements of an argument, and counts its clients."""

    def __init__(self) -> None:
        self.count: int | None = None

    def read(self, value: Any, type_spec: tff.Type) -> list[FlatValue]:
        if isinstance(value, tff.framework.Ingestable):
            raise errors.NeedsNativeError(
                "its argument is a data descriptor; pass the data themselves"
            )
        if isinstance(type_spec, tff.StructType):
            pairs = zip(fields(value, type_spec, check_names=True), type_spec)
            return [x for pair in pairs for x in self.read(*pair)]
        member = getattr(type_spec, "member", type_spec)
        if not isinstance(type_spec, tff.FederatedType) or type_spec.all_equal:
            return [column[0] for column in _columns([value], member)]
        is_stack = isinstance(value, np.ndarray) and value.ndim > 0
        if not is_stack and not isinstance(value, (list, tuple)):
            got = type(value).__name__
            raise TypeError(f"Expected a list for {type_spec}, got {got}.")
        if self.count not in (None, len(value)):
            raise ValueError(
                f"Conflicting cardinalities for CLIENTS: {len(value)} vs {self.count}"
            )
        self.count = len(value)
        columns = zip(_columns(list(value), member), elements.flat_types(member))
        return [
            {"clients": wire.to_runs(c) if isinstance(t, tff.TensorType) else c}
            for c, t in columns
        ]


def _columns(
    values: list[object], type_spec: tff.Type, in_sequence: bool = False
) -> list[list[Any]]:
    """For each flat value of an unplaced type, lists that part of all of `values`."""
    if isinstance(type_spec, tff.TensorType):
        convert = _element_tensor if in_sequence else _tensor
        return [[convert(value, type_spec) for value in values]]
    if isinstance(type_spec, tff.SequenceType):
        return [_sequences(values, type_spec)]
    rows = [(_element_fields if in_sequence else fields)(v, type_spec) for v in values]
    return [
        column
        for i, field in enumerate(type_spec)
        for column in _columns([row[i] for row in rows], field, in_sequence)
    ]


def fields(value: Any, struct: tff.Type, check_names: bool = False) -> Sequence[object]:
    """Lists the fields by position. Native checks names only outside placements."""
    if isinstance(value, tf.SparseTensor):  # These are the fields of TFF's own types.
        value = value.indices, value.values, value.dense_shape
    elif isinstance(value, tf.RaggedTensor):
        value = value.flat_values, value.nested_row_splits
    if type(value) not in (tuple, list):
        value = tff.structure.from_container(value)
        given, names = map(tff.structure.name_list_with_nones, (value, struct))
        if check_names and any(a not in (None, b) for a, b in zip(given, names)):
            raise _mismatch(struct, f"the fields {given}")
    if len(value) != len(struct):
        raise _mismatch(struct, f"{len(value)} fields")
    return value


def _element_fields(value: Any, struct: tff.Type) -> Sequence[object]:
    """In an element of a sequence, native matches fields by name if they have one."""
    if type(value) in (tuple, list):
        return fields(value, struct)
    if not isinstance(value, Mapping):
        value = tff.structure.from_container(value)
        if not tff.structure.name_list(value) or not tff.structure.name_list(struct):
            return fields(value, struct)
        value = tff.structure.to_odict(value)
    given, names = list(value), tff.structure.name_list_with_nones(struct)
    if len(given) != len(names) or set(given) != set(names):
        raise TypeError(f"Expected an element of {struct}, got the fields {given}.")
    return [value[name] for name in names]


def _sequences(values: list[object], type_spec: tff.Type) -> list[UnreadSequence]:
    element, sequences = elements.Element(type_spec.element), []
    checked = None  # The clients' datasets nearly always have one spec.
    for value in values:
        if isinstance(value, tf.data.Dataset):
            if not _same_spec(value.element_spec, checked):
                _check_dataset(value, type_spec.element)
                checked = value.element_spec
        elif isinstance(value, (list, tuple, np.ndarray)):
            columns = map(wire.to_runs, _columns(list(value), type_spec.element, True))
            value = tables.Table(len(value), element.in_tf_order(list(columns)))
        else:
            raise TypeError(
                f"Expected a `tf.data.Dataset` or a list for {type_spec}, got "
                f"{type(value).__name__}."
            )
        sequences.append(UnreadSequence(value, element))
    return sequences


def _same_spec(a: Any, b: Any) -> bool:
    """Compares two `element_spec`s, much faster than TFF types or `==` would."""
    if type(a) is not type(b):
        return False
    if isinstance(a, tf.TensorSpec):
        return bool(a.dtype == b.dtype and a.shape == b.shape)
    if isinstance(a, Mapping):
        return list(a) == list(b) and all(_same_spec(a[key], b[key]) for key in a)
    return isinstance(a, tuple) and len(a) == len(b) and all(map(_same_spec, a, b))


def _check_dataset(dataset: tf.data.Dataset, element: tff.Type) -> None:
    given = tff.types.tensorflow_to_type(dataset.element_spec)
    value_serialization._check_container_compat_with_tf_nest(given)
    if not element.is_assignable_from(given):
        raise TypeError(f"Expected a dataset of {element}, got one of {given}.")


def _tensor(value: object, type_spec: tff.TensorType) -> np.ndarray:
    """Returns the array for a tensor that is not inside a sequence."""
    dtype = type_spec.dtype
    if type(value) is np.ndarray and value.dtype == dtype and dtype.kind != "U":
        return _checked(value, type_spec)
    parts = [_to_numpy(part) for part in tf.nest.flatten(value)]
    value = tf.nest.pack_sequence_as(value, parts)
    if dtype.type is np.str_:
        return _checked(_text(value, type_spec), type_spec)
    for part in parts:
        if not tff_arrays.is_compatible_dtype(part, dtype.type):
            got = getattr(part, "dtype", type(part).__name__)
            raise _mismatch(type_spec, f"one of {got}")
    return _checked(np.asarray(value, dtype), type_spec)


def _element_tensor(value: object, type_spec: tff.TensorType) -> np.ndarray:
    """Inside a list that stands for a sequence, TensorFlow's conversions apply."""
    if type_spec.dtype.type is np.str_:
        return _tensor(value, type_spec)
    if type(value) is not np.ndarray or value.dtype != type_spec.dtype:
        value = np.asarray(tf.convert_to_tensor(value, elements.dtype_of(type_spec)))
    return _checked(value, type_spec)


def _to_numpy(value: object) -> object:
    if isinstance(value, (tf.Tensor, tf.Variable)):
        return value.numpy()
    is_foreign = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return np.asarray(value) if is_foreign else value


def _text(value: object, type_spec: tff.TensorType) -> np.ndarray:
    array = np.array(value, object)
    items = [x.encode() if isinstance(x, str) else x for x in array.flat]
    for item in items:
        if not isinstance(item, bytes):
            raise _mismatch(type_spec, f"one of {type(item).__name__}")
    return np.array(items, object).reshape(array.shape)


def _checked(array: np.ndarray, type_spec: tff.TensorType) -> np.ndarray:
    if (shape := type_spec.shape) is not None and (
        len(shape) != array.ndim
        or any(want not in (None, got) for want, got in zip(shape, array.shape))
    ):
        raise _mismatch(type_spec, f"the shape {array.shape}")
    return array


def _mismatch(type_spec: tff.Type, got: str) -> TypeError:
    return TypeError(f"Expected a value of type {type_spec}, got {got}.")
