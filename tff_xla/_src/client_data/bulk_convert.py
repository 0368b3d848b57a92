"""Checks many values of one type at once, and splits them into lists of atoms.

A cohort has thousands of batches, so clean input is handled a list at a time.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import federated_language as fl
import numpy as np

from tff_xla._src import sequences, structures
from tff_xla._src.client_data import host_copies, per_client
from tff_xla._src.structures import foreign

Where = Callable[[int], str]  # Names the place of the value with some index.
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")


def split(
    values: Sequence[Any], type_spec: fl.Type, where: Where
) -> list[per_client.HostData]:
    """Returns the atoms of `spec`, each for all of `values`."""
    if isinstance(type_spec, fl.TensorType):
        return [_tensors(values, type_spec, where)]
    if isinstance(type_spec, fl.SequenceType):
        return [_sequences(values, type_spec, where)]
    flat_values = []
    for step, field, column in zip(
        structures.steps(type_spec),
        type_spec,
        _fields(values, type_spec, where),
        strict=True,
    ):
        flat_values += split(column, field, lambda i, s=step: where(i) + s)  # type: ignore[misc]
    return flat_values


def as_list(
    value: Any, type_spec: fl.Type, keep: Callable[[Any], Any] = host_copies.take
) -> Sequence[Any]:
    """Lists the elements of a sequence, or the members of a value at the clients."""
    if type(value) in (list, tuple):
        return value
    if foreign.is_table(value):
        member = (
            type_spec.element
            if isinstance(type_spec, fl.SequenceType)
            else type_spec.member
        )
        if isinstance(member, fl.StructType):  # Each column keeps its dtype.
            columns = map(np.asarray, structures.fields(value, member))
            return list(zip(*columns, strict=True))
    if foreign.is_array(value):
        array = value if np.ma.isMaskedArray(value) else foreign.to_numpy(value)
        if array.ndim:
            return list(array)
    elif (elements := host_copies.iterate(value)) is not None:
        # A generator may fill one buffer again for each element.
        return list(map(keep, elements))
    raise structures.MismatchError(
        f"a list for {type_spec}", structures.describe(value)
    )


def _each(fn: Callable[[Any], Any], values: Sequence[Any], where: Where) -> list[Any]:
    results: list[Any] = []
    try:
        for value in values:
            results.append(fn(value))
    except structures.MismatchError as error:
        error.at(where(len(results)))
        raise
    return results


def _tensors(
    values: Sequence[Any], type_spec: fl.TensorType, where: Where
) -> per_client.HostData:
    if values and type_spec.dtype.kind != "U":
        with contextlib.suppress(structures.MismatchError):  # It is found again below.
            if (value := _alike(values, type_spec)) is not None:
                return value
    arrays = _each(
        lambda x: np.asarray(structures.to_tensor(x, type_spec)), values, where
    )
    return per_client.HostData(type_spec, [arrays], None)


def _alike(
    values: Sequence[Any], type_spec: fl.TensorType
) -> per_client.HostData | None:
    """Converts Python numbers of one type, or NumPy values of one dtype, at once."""
    kinds = set(map(type, values))
    if kinds in ({int}, {float}, {bool}) and type_spec.shape == ():
        numbers = structures.to_tensor(values, fl.TensorType(type_spec.dtype, [None]))
        return per_client.HostData(
            type_spec, [list(numbers)], None, [[()] * len(values)]
        )
    if not all(kind is np.ndarray or issubclass(kind, np.number) for kind in kinds):
        return None
    dtype, shapes = values[0].dtype, list(map(_SHAPE, values))
    if (
        dtype.hasobject
        or operator.countOf(map(_DTYPE, values), dtype) < len(values)
        or not all(structures.fits(shape, type_spec) for shape in set(shapes))
    ):
        return None
    if dtype != type_spec.dtype:
        if not dtype.kind == type_spec.dtype.kind == "f":  # Not every value may fit.
            flat = np.concatenate(values, axis=None)
            structures.to_tensor(flat, fl.TensorType(type_spec.dtype, [None]))
        values = [value.astype(type_spec.dtype) for value in values]
    return per_client.HostData(type_spec, [values], None, [shapes])


def _fields(values: Sequence[Any], type_spec: fl.StructType, where: Where) -> list[Any]:
    kinds, names = set(map(type, values)), [name for name, _ in type_spec.items()]
    in_order = all(
        kind in (tuple, list)
        or (issubclass(kind, tuple) and getattr(kind, "_fields", ()) == tuple(names))
        for kind in kinds
    )
    by_name = kinds <= structures.DICTS and all(names)
    if (in_order or by_name) and set(map(len, values)) <= {len(type_spec)}:
        with contextlib.suppress(KeyError):
            return _columns(values, range(len(type_spec)) if in_order else names)
    values = _each(lambda value: structures.fields(value, type_spec), values, where)
    return _columns(values, range(len(type_spec)))


def _columns(rows: Sequence[Any], keys: Iterable[Any]) -> list[Any]:
    return [list(map(operator.itemgetter(key), rows)) for key in keys]


def _sequences(
    values: Sequence[Any], type_spec: fl.SequenceType, where: Where
) -> per_client.HostData:
    if not set(map(type, values)) <= {list, tuple}:
        values = _each(lambda value: as_list(value, type_spec), values, where)
    lengths = np.fromiter(map(len, values), np.int32, len(values))

    def element(index: int) -> str:
        owner = int(np.searchsorted(np.cumsum(lengths), index, side="right"))
        return f"{where(owner)}, element {index - lengths[:owner].sum()}"

    flat_values = split(
        list(itertools.chain.from_iterable(values)), type_spec.element, element
    )
    shapes = [
        flat_value.shapes[0] if flat_value.lengths is None else None
        for flat_value in flat_values
    ]
    return per_client.HostData(
        type_spec, list(map(_one_for_each, flat_values)), lengths, shapes
    )


def _one_for_each(value: per_client.HostData) -> Sequence[Any]:
    if value.lengths is None:
        return value.parts[0]
    nested: list[sequences.Listed] = per_client.members(value, len(value))
    return nested
