"""Copies what the caller may change later."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from federated_language.common_libs import structure

from tff_xla._src.base.types import Array
from tff_xla._src.runtime.client_data import rounding
from tff_xla._src.runtime.client_data.per_client import host_copy
from tff_xla._src.values import structures
from tff_xla._src.values.structures import containers, foreign

_WORTH_ALIGNING = 2**14  # Bytes.
_is_node = jax.tree_util.is_tree_node
Copy = Callable[[object], object]


def take(value: object) -> object:
    """Returns a copy on the host, with iterables read to the end."""
    return _copy(value, _read)


def of_arrays(value: object) -> object:
    """Copies containers and their arrays, but not what is on the devices or lazy."""
    return _copy(value, lambda x: private(x) if isinstance(x, jax.Array) else x)


def private(array: Array) -> Array:
    """Returns a tensor that a device may read after the call has returned."""
    if type(array) is not np.ndarray:
        if not may_be_a_view(array):
            return array
        array = np.asarray(array)
    return array.copy() if array.nbytes < _WORTH_ALIGNING else host_copy(array)


def may_be_a_view(array: Any) -> bool:
    """On a CPU, `jnp.asarray` and `device_put` can share a NumPy array's memory."""
    return (
        not isinstance(getattr(array, "sharding", None), jax.NamedSharding)
        and isinstance(getattr(array, "device", None), jax.Device)
        and array.device.platform == "cpu"
        and isinstance(array.dtype, np.dtype)
        and array.is_ready()  # Otherwise it is being computed.
    )


def iterate(value: Any) -> Iterable[object] | None:
    """Returns the elements of a collection or a data set, else `None`."""
    if isinstance(value, Mapping | str | bytes | set | frozenset):
        return None
    if foreign.is_endless(value):
        raise ValueError("This dataset repeats for ever. End it with `take(count)`.")
    if isinstance(value, Iterable):
        return value
    if not hasattr(value, "__getitem__"):
        return None
    # A PyTorch dataset need not raise an `IndexError` at its end.
    sized = hasattr(value, "__len__")
    return map(value.__getitem__, range(len(value))) if sized else value


def _read(value: object) -> object:
    """Copies a JAX array, or an object that is no container that we know."""
    if isinstance(value, jax.Array):
        return value.copy() if containers.is_key(value) else np.array(value)
    if hasattr(value, "flat_values"):  # A `tf.RaggedTensor` may be a struct.
        return value
    elements = iterate(value)
    return copy.deepcopy(value) if elements is None else list(map(take, elements))


def _copy(value: Any, other: Copy) -> object:
    """Copies containers and host arrays, and leaves all else to `other`."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind in (list, tuple):
        return kind([_copy(child, other) for child in value])
    if isinstance(value, (np.number, np.bool_, str, bytes, int, float, complex)):
        return value

    def inner(child: object) -> object:
        return _copy(child, other)

    if isinstance(value, jax.Array):
        return other(value)
    if kind is dict or (isinstance(value, Mapping) and not _is_node(kind)):
        return {key: inner(child) for key, child in value.items()}
    if _is_node(kind):
        return jax.tree.map(inner, value, is_leaf=lambda node: node is not value)
    if kind is structure.Struct:
        return kind([(n, inner(child)) for n, child in structure.iter_elements(value)])
    if dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__"):
        twin = copy.copy(value)
        for name, child in structures.attributes(value).items():
            object.__setattr__(twin, name, inner(child))  # It may be frozen.
        return twin
    return _array(value, inner) if foreign.is_array(value) else other(value)


def _array(value: Any, cell: Copy) -> object:
    """Keeps labels and masks. The cells of an array of objects are copied too."""
    if foreign.is_pandas(value):
        twin = value.copy()
        if value.ndim == 1:
            return twin.map(cell) if twin.dtype == object else twin
        for i in np.flatnonzero(value.dtypes == np.dtype(object)):
            twin.isetitem(i, twin.iloc[:, i].map(cell))
        return twin
    rounding.require_exact_matrix(value)
    array = (value if np.ma.isMaskedArray(value) else foreign.to_numpy(value)).copy()
    if array.dtype == object:
        for index in np.ndindex(array.shape):
            array[index] = cell(array[index])
    return array
