"""Converts what users pass for a tensor, and refuses what would lose its value."""

import functools
from typing import Any

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array, Size
from tff_xla._src.values.structures import foreign
from tff_xla._src.values.structures.mismatch import MismatchError, describe


def dtype_of(type_spec: fl.TensorType) -> np.dtype:
    """Returns the dtype of the arrays of a type. Strings are `bytes` objects."""
    return np.dtype(object) if type_spec.dtype.kind in "US" else type_spec.dtype


def empty_shape(type_spec: fl.TensorType) -> tuple[int, ...]:
    """Returns the type's shape, with 0 for each unknown size."""
    return tuple(size or 0 for size in type_spec.shape or ())


def is_text(value: object) -> bool:
    """Tells whether a flat value is a tensor of strings, which XLA cannot hold."""
    return isinstance(value, np.ndarray) and value.dtype == object


def has_text(type_spec: fl.Type) -> bool:
    """Tells whether a value of the type holds strings."""
    if isinstance(type_spec, fl.TensorType):
        return dtype_of(type_spec).kind == "O"
    is_sequence = isinstance(type_spec, fl.SequenceType)
    return any(map(has_text, [type_spec.element] if is_sequence else type_spec))


def fits(shape: tuple[Size | None, ...], type_spec: fl.TensorType) -> bool:
    """Tells whether the type allows `shape`."""
    if type_spec.shape is None or shape == type_spec.shape:
        return True
    return len(shape) == len(type_spec.shape) and all(
        want is None or got == want
        for got, want in zip(shape, type_spec.shape, strict=True)
    )


def to_tensor(value: object, type_spec: fl.TensorType) -> Any:
    """Returns `value` as a NumPy or JAX array of a type, copied only if needed."""
    array: Array
    if type_spec.dtype.kind == "U":
        array = _to_text(value, type_spec)
    elif (
        type(value) is np.ndarray or isinstance(value, jax.Array)
    ) and value.dtype == type_spec.dtype:
        array = value
    else:
        array = _to_numbers(value, type_spec)
    if not fits(array.shape, type_spec):
        if array.shape == (0,) and type_spec.shape and type_spec.shape[0] is None:
            return array.reshape(empty_shape(type_spec))  # From `[]`.
        raise MismatchError(type_spec, describe(array))
    return array


def _to_text(value: object, type_spec: fl.TensorType) -> np.ndarray:
    # Not through NumPy's own strings, which drop trailing zeros.
    given = foreign.to_numpy(value) if foreign.is_array(value) else value
    array = np.array(given, object)
    items = [x.encode() if isinstance(x, str) else x for x in array.flat]
    if not all(isinstance(x, bytes) for x in items):
        raise MismatchError(type_spec, describe(value))
    return np.array([bytes(x) for x in items], dtype=object).reshape(array.shape)


def _to_numbers(value: object, type_spec: fl.TensorType) -> np.ndarray:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise MismatchError(type_spec, "a masked array; fill or compress it")
    cells, dtype = value, type_spec.dtype
    try:
        array = foreign.to_numpy(value)
        if array.dtype == object:
            cells = array.tolist()
            array = foreign.to_numpy(cells)
        is_list = type(cells) in (list, tuple)
        if array.dtype.kind == "f" and dtype.kind in "iu" and is_list:
            # NumPy makes floats of a list that mixes huge and small integers.
            exact = np.array(cells, object)
            if (exact == (floors := exact // 1)).all():
                array = floors.astype(dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise MismatchError(type_spec, f"{describe(value)} ({error})") from None
    if array.dtype == dtype:
        return array
    if not _converts(array.dtype, dtype):
        raise MismatchError(type_spec, describe(value))
    if dtype.kind not in "biu":
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if (changed := converted != array).any():
        got = f"{describe(array)} with {array[changed].flat[0]}, which won't fit"
        raise MismatchError(type_spec, got)
    return converted


@functools.lru_cache
def _converts(source: np.dtype, target: np.dtype) -> bool:
    numeric = source.kind == "b" or jnp.issubdtype(source, jnp.number)
    return numeric and (source.kind != "c" or target.kind == "c")
