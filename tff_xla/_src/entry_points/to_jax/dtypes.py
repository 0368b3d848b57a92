"""Tensors at the edge of a JAX function, where they have the caller's widths."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import Array, DType
from tff_xla._src.values import structures

NEEDS_X64 = "Turn `jax_enable_x64` on."


def is_traced(value: object) -> bool:
    """Tells whether a pytree holds a tracer."""
    leaves = jax.tree.leaves(value, lambda x: not jax.tree_util.is_tree_node(type(x)))
    return any(isinstance(x, jax.core.Tracer) for x in leaves)


def read(value: object, type_spec: fl.TensorType) -> Array:
    """Checks a tensor. An array on a device keeps its dtype until it is inside."""
    if not isinstance(value, jax.Array) and not is_traced(value):
        # A device may read a NumPy array in place, after the call has returned.
        return canonicalize(np.array(structures.to_tensor(value, type_spec)))
    array = jnp.asarray(value)
    # A tracer's values are unknown, so it may only widen: bool, int, float, complex.
    kinds = [np.bool_, jnp.integer, jnp.floating, jnp.complexfloating]
    given, wanted = (
        [jnp.issubdtype(dtype, kind) for kind in kinds]
        for dtype in (array.dtype, type_spec.dtype)
    )
    if any(given) and any(wanted) and given.index(True) <= wanted.index(True):
        if structures.fits(array.shape, type_spec):
            return array
    elif not is_traced(array):
        return canonicalize(structures.to_tensor(array, type_spec))
    raise structures.MismatchError(type_spec, structures.describe(array))


def canonicalize(array: np.ndarray) -> np.ndarray:
    """Gives an array the dtype that JAX would, but loses no integer."""
    if structures.is_text(array):
        return array
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    result = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and result is not array and (result != array).any():
        raise ValueError(
            f"An argument holds {array[result != array].flat[0]}, which does not fit "
            f"JAX's {dtype}. {NEEDS_X64}"
        )
    return result


def convert(array: Array, dtype: DType) -> tuple[jax.Array, jax.Array | None]:
    """Returns an array as `dtype`, and where it fits; `None` if it always does."""
    result = jnp.asarray(array, dtype)
    if not jnp.issubdtype(dtype, jnp.integer) or np.can_cast(array.dtype, dtype):
        return result, None
    return result, (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
