"""Checks many values of one type at once, and splits them into flat values.

A cohort has thousands of batches, so clean input is handled a list at a time.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import federated_language as fl
import numpy as np

from tff_xla._src.runtime.client_data import host_copies, per_client
from tff_xla._src.runtime.client_data.per_client import HostData
from tff_xla._src.values import structures
from tff_xla._src.values.structures import MismatchError, foreign

T = TypeVar("T")
Where = Callable[[int], str]  # Names the place of the value with some index.
Columns = list[list[object]]
_DTYPE, _SHAPE = operator.attrgetter("dtype"), operator.attrgetter("shape")


def by_id(ids: Sequence[Hashable]) -> Where:
    """Makes an error name a client by its id."""
    return lambda i: f", the client {ids[i]!r}"


def split(values: Sequence[object], type_spec: fl.Type, where: Where) -> list[HostData]:
    """Returns the flat values of `type_spec`, each of which holds all of `values`."""
    if isinstance(type_spec, fl.TensorType):
        return [_tensors(values, type_spec, where)]
    if isinstance(type_spec, fl.SequenceType):
        return [_sequences(values, type_spec, where)]
    flat_values = []
    steps, columns = structures.steps(type_spec), _fields(values, type_spec, where)
    for step, field, column in zip(steps, type_spec, columns, strict=True):
        flat_values += split(column, field, lambda i, s=step: where(i) + s)  # type: ignore[misc]
    return flat_values


def as_list(
    value: Any, type_spec: fl.Type, keep: Callable[[object], object] = host_copies.take
) -> Sequence[object]:
    """Lists the elements of a sequence, or the members of a value at the clients.

    `keep` is applied to each item of an iterable before the next is read, since a
    generator may fill one buffer again and again.
    """
    if type(value) in (list, tuple):
        return value
    is_sequence = isinstance(type_spec, fl.SequenceType)
    item = type_spec.element if is_sequence else type_spec.member
    if isinstance(value, Mapping) and not is_sequence:
        got = "a mapping; pass its values, or a `tff_xla.Population` of it"
        raise MismatchError(f"a list with a {item} for each client", got)
    if isinstance(value, Mapping) and isinstance(item, fl.StructType):
        return rows(value, item)
    if foreign.is_table(value) and isinstance(item, fl.StructType):
        columns = map(np.asarray, structures.fields(value, item))  # Each has a dtype.
        return list(zip(*columns, strict=True))
    if foreign.is_array(value):
        array = value if np.ma.isMaskedArray(value) else foreign.to_numpy(value)
        if array.ndim:
            return list(array)
    elif (elements := host_copies.iterate(value)) is not None:
        return list(map(keep, elements))
    raise MismatchError(f"a list for {type_spec}", structures.describe(value))


def rows(columns: Any, element: fl.Type, stacked: bool = False) -> Sequence[object]:
    """Lists the elements that a tree of columns holds, each as nested tuples.

    Mappings and tuples are structs, and all else is a column. With `stacked`, the
    columns are known to be arrays, so any container is a struct.
    """
    if not isinstance(element, fl.StructType) or not (
        stacked or isinstance(columns, Mapping | tuple)
    ):
        return as_list(columns, fl.SequenceType(element))
    pairs = list(zip(structures.fields(columns, element), element, strict=True))
    parts = [rows(column, field, stacked) for column, field in pairs]
    for i, (column, field) in enumerate(pairs):
        if not parts[i] and not structures.flat_types(field):  # `()` is in every row.
            parts[i] = [column] * max(map(len, parts))
    if len(set(lengths := list(map(len, parts)))) > 1:
        raise MismatchError("equally long columns", f"the lengths {lengths}")
    return list(zip(*parts, strict=True))


def each(fn: Callable[[object], T], values: Sequence[object], where: Where) -> list[T]:
    """Applies `fn` to one value at a time, so that an error can say which it was."""
    results: list[T] = []
    try:
        for value in values:
            results.append(fn(value))
    except MismatchError as error:
        error.at(where(len(results)))
        raise
    return results


def _tensors(
    values: Sequence[object], type_spec: fl.TensorType, where: Where
) -> HostData:
    if values and type_spec.dtype.kind != "U":
        with contextlib.suppress(MismatchError):  # Raised again below, with its place.
            if (value := _alike(values, type_spec)) is not None:
                return value
    arrays = each(lambda x: structures.to_tensor(x, type_spec), values, where)
    return HostData(type_spec, [list(map(np.asarray, arrays))], None)


def _alike(values: Sequence[Any], type_spec: fl.TensorType) -> HostData | None:
    """Converts Python numbers of one type, or NumPy values of one dtype, at once."""
    kinds = set(map(type, values))
    if kinds in ({int}, {float}, {bool}) and type_spec.shape == ():
        numbers = structures.to_tensor(values, fl.TensorType(type_spec.dtype, [None]))
        return HostData(type_spec, [list(numbers)], None, [[()] * len(values)])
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
    return HostData(type_spec, [values], None, [shapes])


def _fields(values: Sequence[Any], type_spec: fl.StructType, where: Where) -> Columns:
    """Lists each field of all the values."""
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
    values = each(lambda value: structures.fields(value, type_spec), values, where)
    return _columns(values, range(len(type_spec)))


def _columns(values: Sequence[Any], keys: Iterable[int | str]) -> Columns:
    return [list(map(operator.itemgetter(key), values)) for key in keys]


def _sequences(
    values: Sequence[Any], type_spec: fl.SequenceType, where: Where
) -> HostData:
    if not set(map(type, values)) <= {list, tuple}:
        values = each(lambda value: as_list(value, type_spec), values, where)
    lengths = np.fromiter(map(len, values), np.int32, len(values))

    def element(index: int) -> str:
        owner = int(np.searchsorted(np.cumsum(lengths), index, side="right"))
        return f"{where(owner)}, element {index - lengths[:owner].sum()}"

    elements = list(itertools.chain.from_iterable(values))
    fields = split(elements, type_spec.element, element)
    # A field that is a sequence itself has one `Listed` for each element.
    parts = [
        x.parts[0] if x.lengths is None else per_client.members(x, len(x))
        for x in fields
    ]
    shapes = [x.shapes[0] if x.lengths is None else None for x in fields]
    return HostData(type_spec, parts, lengths, shapes)
