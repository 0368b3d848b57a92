"""Between a leaf's flat atoms and the pytrees that the user's function sees."""

from collections.abc import Iterable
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
