"""Takes structs apart and puts them together again, as their types say."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import federated_language as fl
from federated_language.common_libs import structure

from tff_xla._src.base.types import PyTree
from tff_xla._src.values.structures import containers, foreign
from tff_xla._src.values.structures.mismatch import MismatchError, describe

T = TypeVar("T")

DICTS = frozenset({dict, collections.OrderedDict})
# Types are abstract classes, for which a failing `isinstance` is slow.
_STRUCTS = frozenset({fl.StructType, fl.StructWithPythonType})


def flat_types(type_spec: fl.Type | None) -> list[fl.Type]:
    """Lists the tensor and sequence types in `type_spec`, in order."""
    if isinstance(type_spec, fl.FederatedType):
        return flat_types(type_spec.member)
    if isinstance(type_spec, fl.StructType):
        return [part for field in type_spec for part in flat_types(field)]
    return [] if type_spec is None else [type_spec]


def paths(type_spec: fl.Type) -> list[str]:
    """Lists where each part that is not a struct is, such as `.batch[0]`."""
    if not isinstance(type_spec, fl.StructType):
        return [""]
    pairs = zip(steps(type_spec), type_spec, strict=True)
    return [step + rest for step, field in pairs for rest in paths(field)]


def steps(type_spec: fl.StructType) -> list[str]:
    """Lists how a path names each field."""
    names = structure.name_list_with_nones(type_spec)
    return [f".{name}" if name else f"[{i}]" for i, name in enumerate(names)]


def flatten(
    value: PyTree, type_spec: fl.Type, convert: Callable[[Any, fl.Type], T]
) -> list[T]:
    """Lists `convert(part, its type)` for the parts of `value` that are not structs."""
    if type(type_spec) not in _STRUCTS:
        return [convert(value, type_spec)]
    flat, children = [], fields(value, type_spec)
    for i, (field, child) in enumerate(zip(type_spec, children, strict=True)):
        try:
            if type(field) in _STRUCTS:
                flat += flatten(child, field, convert)
            else:
                flat.append(convert(child, field))
        except MismatchError as error:
            error.at(steps(type_spec)[i])
            raise
    return flat


def fields(value: PyTree, type_spec: fl.StructType) -> Sequence[PyTree]:
    """Lists the fields of `value` in the type's order, by name if both have names."""
    kind, names = type(value), structure.name_list_with_nones(type_spec)
    if kind in (tuple, list) and len(value) == len(names):
        return value
    if kind is structure.Struct and structure.name_list_with_nones(value) == names:
        return list(value)
    if kind in DICTS and value.keys() == set(names) and all(names):
        return [value[name] for name in names]
    given = _children(value, type_spec)
    keys = [name for name, _ in given]
    if len(keys) == len(names):
        if keys == names or not any(keys) or _is_positional(value, names):
            return [child for _, child in given]
        if all(names) and set(keys) == set(names):
            return list(map(dict(given).get, names))
    got = f"the fields {keys}" if any(keys) else describe(value)
    raise MismatchError(type_spec, got)


def _is_positional(value: object, names: list[str | None]) -> bool:
    """Names may be ignored if the type has none and the value has a fixed order."""
    return not any(names) and not isinstance(value, Mapping)


def _children(value: PyTree, type_spec: fl.StructType) -> containers.Children:
    container = type_spec.python_container
    is_node = container is not None and issubclass(container, containers.Node)
    if is_node and isinstance(value, container.original):
        if (node := containers.open_node(value)) is None:  # The bits of a PRNG key.
            return [(None, value)]
        if node[0] is not container:
            raise MismatchError(container.definition, str(node[0].definition))
        return node[1]
    if isinstance(value, structure.Struct):
        return structure.to_elements(value)
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise MismatchError(type_spec, f"the keys {list(value)}")
        return list(value.items())
    if hasattr(value, "_fields") or hasattr(value, "__attrs_attrs__"):
        return list(attributes(value).items())
    if isinstance(value, tuple | list):
        return [(None, child) for child in value]
    if (node := containers.open_node(value)) is not None:
        return node[1]
    if dataclasses.is_dataclass(value):
        return list(attributes(value).items())
    if (columns := foreign.labelled(value)) is not None:
        return columns
    names = structure.name_list_with_nones(type_spec)
    if not foreign.is_array(value) and names and all(names):
        with contextlib.suppress(AttributeError):  # As in a `tf.SparseTensor`.
            return [(name, getattr(value, name)) for name in names]
    raise MismatchError(type_spec, describe(value))


def attributes(value: Any) -> dict[str, PyTree]:
    """Returns the fields of a named tuple, a dataclass or an `attrs` instance."""
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    is_dataclass = dataclasses.is_dataclass(value)
    declared = dataclasses.fields(value) if is_dataclass else value.__attrs_attrs__
    return {field.name: getattr(value, field.name) for field in declared}


def build(
    type_spec: fl.Type, make: Callable[[fl.Type], object], plain: bool = False
) -> PyTree:
    """Builds a value in the type's containers; `make` gives each part in turn.

    If `plain`, a pytree node that `fl` cannot index stays a dict or a tuple.
    """
    if type(type_spec) not in _STRUCTS:
        return make(type_spec)
    parts = [build(field, make, plain) for field in type_spec]
    return _constructor(type_spec, plain)(parts)


@functools.cache  # `fl` itself keeps every type for ever.
def _constructor(
    type_spec: fl.StructType, plain: bool
) -> Callable[[list[PyTree]], PyTree]:
    container = type_spec.python_container
    names = structure.name_list_with_nones(type_spec)
    if container is not None and issubclass(container, containers.Node):
        if not plain:
            return container.rebuild
        container = dict if issubclass(container, dict) else tuple
    if container in (None, tuple, list):
        if not any(names):
            return container or tuple
        container = collections.OrderedDict
    if any(names) and not all(names):
        container = structure.Struct
    elif not issubclass(container, Mapping) or dataclasses.is_dataclass(container):
        return lambda parts: container(**dict(zip(names, parts, strict=True)))
    return lambda parts: container(list(zip(names, parts, strict=True)))
