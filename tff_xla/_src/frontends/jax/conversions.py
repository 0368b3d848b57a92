"""Converts between flat values and the pytrees that the user's function sees."""

from collections.abc import Iterable, Iterator
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import PyTree
from tff_xla._src.frontends.jax import outlines
from tff_xla._src.passes import padding
from tff_xla._src.values import sequences, structures
from tff_xla._src.values.sequences import FlatValue


def to_pytree(values: Iterable[object], type_spec: fl.Type) -> PyTree:
    """Puts flat values into the type's containers, with JAX arrays for tensors."""
    remaining = iter(values)
    return structures.build(type_spec, lambda part: _to_user(next(remaining), part))


def _to_user(value: Any, type_spec: fl.Type) -> PyTree:
    if isinstance(type_spec, fl.SequenceType):
        return value.restructure(lambda element: to_pytree(element, type_spec.element))
    if padding.is_padded(value) or structures.is_text(value):
        return value
    return jnp.asarray(value, type_spec.dtype)


def flatten(value: PyTree, type_spec: fl.Type) -> list[FlatValue]:
    """Returns the flat values of a pytree of that type."""
    return structures.flatten(value, type_spec, _to_flat_value)


def _to_flat_value(value: Any, type_spec: fl.Type) -> Any:
    if isinstance(type_spec, fl.SequenceType):
        if not isinstance(value, sequences.Sequence):
            raise structures.MismatchError(type_spec, structures.describe(value))
        return value.restructure(lambda x: tuple(flatten(x, type_spec.element)))
    if padding.is_padded(value):
        return value
    if not isinstance(value, jax.Array) and not hasattr(value, "dimension_as_value"):
        if np.ndim(value) == 0 and not structures.fits((), type_spec):
            value = np.full(structures.empty_shape(type_spec), value)
        return structures.to_tensor(value, type_spec)
    # The state of a loop that never ran may still be a bare, weakly typed number.
    array = jax.lax.convert_element_type(jnp.asarray(value), type_spec.dtype)
    if array.ndim == 0 and type_spec.shape and None not in type_spec.shape:
        array = jnp.broadcast_to(array, type_spec.shape)
    if not structures.fits(array.shape, type_spec):
        raise structures.MismatchError(type_spec, structures.describe(array))
    return array


def local_type(value: PyTree, order: structures.KeyOrder) -> fl.Type:
    """As `type_of`, also for padded arrays and sequences."""

    def first(node: PyTree) -> PyTree:
        if padding.is_padded(node):
            sizes = zip(node.data.shape, node.dims, strict=True)
            return fl.TensorType(node.data.dtype, [None if d else s for s, d in sizes])
        if isinstance(node, sequences.Indexed):
            return fl.SequenceType(local_type(node.element(np.int32(0)), order))
        if isinstance(node, outlines.Outlined):
            return fl.SequenceType(local_type(node.element, order))
        if isinstance(node, sequences.Listed):
            return fl.SequenceType(local_type(node.elements[0], order))
        return node

    return structures.infer(value, order, first)


def join(a: fl.Type, b: fl.Type) -> fl.Type:
    """Returns the type of both, with `None` for the sizes in which they differ."""
    if a == b:
        return a
    if isinstance(a, fl.SequenceType) and isinstance(b, fl.SequenceType):
        return fl.SequenceType(join(a.element, b.element))
    if isinstance(a, fl.TensorType) and isinstance(b, fl.TensorType):
        if a.dtype == b.dtype and len(a.shape) == len(b.shape):
            sizes = zip(a.shape, b.shape, strict=True)
            return fl.TensorType(a.dtype, [x if x == y else None for x, y in sizes])
    elif isinstance(a, fl.StructType) and isinstance(b, fl.StructType):
        names = [name for name, _ in a.items()]
        if names == [name for name, _ in b.items()]:
            fields = list(zip(names, map(join, a, b), strict=True))
            if a.python_container is None:
                return fl.StructType(fields)
            return fl.StructWithPythonType(fields, a.python_container)
    raise TypeError(
        f"The result has the type {a} for one size of the arguments and {b} for "
        "another. Only its sizes may depend on theirs."
    )


def parts(type_spec: fl.Type | None) -> Iterator[fl.Type]:
    """Yields a type and all the types inside it, the outer ones first."""
    if type_spec is not None:
        yield type_spec
        for child in type_spec.children():
            yield from parts(child)


def tensor_types(type_spec: fl.Type | None) -> list[fl.TensorType]:
    """Lists the tensor types at any depth, those in sequences included."""
    return [part for part in parts(type_spec) if isinstance(part, fl.TensorType)]


def field_names(type_spec: fl.Type | None) -> list[list[str]]:
    """Lists the names of each struct, so that the first to have some keys is last."""
    structs = [part for part in parts(type_spec) if isinstance(part, fl.StructType)]
    # The outermost struct may be only the function's list of parameters.
    return [[name for name, _ in s.items()] for s in [*structs[:1], *structs[:0:-1]]]
