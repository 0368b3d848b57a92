"""The `fl` type of a pytree."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
from federated_language.common_libs import structure

from tff_xla._src.base.types import PyTree
from tff_xla._src.values.structures import containers, flattening, foreign

KeyOrder = Callable[[Mapping[str, object]], list[str]]


def type_of(pytree: PyTree) -> fl.Type:
    """Returns the `fl` type of a pytree of arrays, or of their shapes and dtypes.

    A result of this type comes back as the same pytree: dicts, named tuples, optax
    states, registered classes, PRNG keys and `None`.

    Args:
        pytree: Any pytree whose leaves are arrays, Python numbers, strings or
            `jax.ShapeDtypeStruct`s.

    Returns:
        A tensor type, or a struct type that remembers its containers. The fields of a
        plain dict are sorted, as JAX sorts them.

    Raises:
        TypeError: If a leaf is no array, or has a dtype that federated types lack.

    Examples:
        >>> print(tff_xla.type_of({"w": np.zeros((3, 2), np.float32), "b": 0}))
        <b=int32,w=float32[3,2]>
    """
    return infer(pytree, sorted)


def infer(
    value: PyTree, order: KeyOrder, first: Callable[[PyTree], PyTree] = lambda x: x
) -> fl.Type:
    """Returns the type of `value`, with the keys of plain dicts in `order`.

    `first` sees each node, and may replace it with its type.
    """
    value = first(value)
    if isinstance(value, fl.Type):
        return value
    if isinstance(value, fl.TypedObject):
        return value.type_signature
    if (opened := _open(value, order)) is None:
        return _tensor_type(value)
    container, children = opened
    elements = [(name, infer(child, order, first)) for name, child in children]
    return _struct_type(tuple(elements), container)


@functools.cache  # `fl` keeps every type too, but is slow to find it.
def _struct_type(elements: tuple[object, ...], container: type | None) -> fl.StructType:
    if container is None:
        return fl.StructType(list(elements))
    return fl.StructWithPythonType(list(elements), container)


def _open(value: PyTree, order: KeyOrder) -> tuple[type | None, Iterable[Any]] | None:
    kind = type(value)
    if kind in (tuple, list):
        return kind, [(None, child) for child in value]
    if isinstance(value, structure.Struct):
        return None, structure.to_elements(value)
    if kind in flattening.DICTS and containers.are_field_names(value):
        keys = order(value) if kind is dict else value
        return kind, [(key, value[key]) for key in keys]
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    if is_named_tuple and containers.are_field_names(value._fields):
        return kind, flattening.attributes(value).items()
    if (node := containers.open_node(value)) is not None:
        return node
    if dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__"):
        return kind, flattening.attributes(value).items()
    return None


def _tensor_type(value: Any) -> fl.TensorType:
    if isinstance(value, str | bytes):
        return fl.TensorType(np.str_)
    if type(value) in (bool, int, float, complex):
        wide = isinstance(value, int) and not -(2**31) <= value < 2**31
        return fl.TensorType(np.int64 if wide else jnp.result_type(value))
    dtype: Any = getattr(value, "dtype", None)
    dtype = getattr(dtype, "as_numpy_dtype", dtype)  # TensorFlow's.
    if not isinstance(dtype, np.dtype | type) and foreign.is_array(value):
        value = foreign.to_numpy(value)
        dtype = value.dtype
    if dtype is None or not hasattr(value, "shape"):
        raise TypeError(
            f"A {type(value).__name__} has no federated type. Use arrays in tuples, "
            "dicts or dataclasses, or register the class with `jax.tree_util`."
        )
    dtype = np.dtype(dtype)
    shape = [None if jax.export.is_symbolic_dim(d) else d for d in value.shape]
    try:
        return fl.TensorType(np.str_ if dtype.kind in "OSU" else dtype, shape)
    except NotImplementedError:
        raise TypeError(
            f"Federated types have no {dtype}. Pass another dtype, and cast it inside "
            "the computation."
        ) from None
