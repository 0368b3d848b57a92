"""Atoms as pytrees, which is how they pass from one trace to the next."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src import padding, sequences, structures

# Small constants stay known, so that later leaves can use them as shapes.
_LARGEST_KNOWN = 256


@jax.tree_util.register_static
class Known:
    """A tensor that is known while tracing. This is the only form strings have."""

    def __init__(self, value: np.ndarray) -> None:
        self.value = value
        contents = tuple(value.flat) if structures.is_text(value) else value.tobytes()
        self._key = (value.dtype, value.shape, contents)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Known) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Unrolled:
    """A sequence whose length is known while tracing, most often to be zero."""

    elements: tuple[tuple[Any, ...], ...] = ()


def seal(atom: Any, *, lazy: bool = False, keep_known: bool = False) -> Any:
    """Returns an atom as a pytree. Unless `lazy`, a sequence is evaluated now."""
    if isinstance(atom, sequences.Indexed):
        return sequences.close(atom) if lazy else sequences.tabulate(atom)
    if isinstance(atom, sequences.Listed):
        return Unrolled(tuple(tuple(map(seal, element)) for element in atom.elements))
    concrete = isinstance(atom, np.ndarray | np.generic)
    if structures.is_text(atom) or (
        keep_known and concrete and atom.size <= _LARGEST_KNOWN
    ):
        return Known(np.asarray(atom))
    return atom


def unseal(value: Any) -> Any:
    """Returns the atom as a leaf sees it."""
    if isinstance(value, Known):
        return value.value
    if isinstance(value, Unrolled):
        return sequences.Listed(tuple(map(unseal, e)) for e in value.elements)
    if isinstance(value, sequences.Closed | sequences.Table):
        return value.open()
    return value


def expand(body: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Calls `body` on the contents of padded tensors. Sequences pad their own."""
    padded = {i: x for i, x in enumerate(inputs) if padding.is_padded(x)}
    return padding.expand(
        lambda opened: body(*(opened.get(i, x) for i, x in enumerate(inputs))), padded
    )


def to_host(value: Any) -> Any:
    """Returns a concrete sealed value as the stepwise interpreter holds it."""
    if isinstance(value, Known):
        return value.value
    if isinstance(value, Unrolled):
        return sequences.Listed(tuple(map(to_host, e)) for e in value.elements)
    if isinstance(value, sequences.Table):
        return sequences.Listed(value.elements())
    return value.cropped() if padding.is_padded(value) else value
