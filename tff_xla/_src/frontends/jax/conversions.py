"""Between a leaf's flat atoms and the pytrees that the user's function sees."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src import padding, sequences, structures


def to_pytree(atoms: Iterable[Any], spec: fl.Type) -> Any:
    """Puts atoms into the containers of `spec`, with JAX arrays for tensors."""
    remaining = iter(atoms)
    return structures.build(spec, lambda part: _to_user(next(remaining), part))


def _to_user(atom: Any, spec: fl.Type) -> Any:
    if isinstance(spec, fl.SequenceType):
        return atom.restructure(lambda element: to_pytree(element, spec.element))
    if padding.is_padded(atom) or structures.is_text(atom):
        return atom
    return jnp.asarray(atom, spec.dtype)


def to_atoms(value: Any, spec: fl.Type) -> list[Any]:
    """Flattens a pytree of type `spec`."""
    return structures.flatten(value, spec, _to_atom)


def _to_atom(value: Any, spec: fl.Type) -> Any:
    if isinstance(spec, fl.SequenceType):
        if not isinstance(value, sequences.Sequence):
            raise structures.MismatchError(spec, structures.describe(value))
        return value.restructure(lambda x: tuple(to_atoms(x, spec.element)))
    if padding.is_padded(value):
        return value
    if not isinstance(value, jax.Array) and not hasattr(value, "dimension_as_value"):
        if np.ndim(value) == 0 and not structures.fits((), spec):
            value = np.full(structures.empty_shape(spec), value)
        return structures.to_tensor(value, spec)
    # The state of a loop that never ran may still be a bare, weakly typed number.
    array = jax.lax.convert_element_type(jnp.asarray(value), spec.dtype)
    if array.ndim == 0 and spec.shape and None not in spec.shape:
        array = jnp.broadcast_to(array, spec.shape)
    if not structures.fits(array.shape, spec):
        raise structures.MismatchError(spec, structures.describe(array))
    return array


def type_in_leaf(
    value: Any, order: Callable[[Mapping[str, Any]], list[str]]
) -> fl.Type:
    """As `type_of`, also for the sequences that only a leaf sees."""

    def first(node: Any) -> Any:
        if padding.is_padded(node):
            sizes = zip(node.data.shape, node.dims, strict=True)
            return fl.TensorType(node.data.dtype, [None if d else s for s, d in sizes])
        if isinstance(node, sequences.Indexed):
            return fl.SequenceType(type_in_leaf(node.element(np.int32(0)), order))
        if isinstance(node, sequences.Listed):
            return fl.SequenceType(type_in_leaf(node.elements[0], order))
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


def _parts(spec: fl.Type | None) -> Iterator[fl.Type]:
    if spec is not None:
        yield spec
        for child in spec.children():
            yield from _parts(child)


def tensor_types(spec: fl.Type | None) -> list[fl.TensorType]:
    """Lists the tensor types at any depth, those in sequences included."""
    return [part for part in _parts(spec) if isinstance(part, fl.TensorType)]


def field_names(spec: fl.Type | None) -> list[list[str]]:
    """Lists the names of each struct, so that the first to have some keys is last."""
    structs = [part for part in _parts(spec) if isinstance(part, fl.StructType)]
    # The outermost struct may be only the function's list of parameters.
    return [[name for name, _ in s.items()] for s in [*structs[:1], *structs[:0:-1]]]
