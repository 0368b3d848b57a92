"""Container classes that let an `fl` struct type stand for any pytree node.

`fl` keeps only a class with a struct type, and a node such as a Flax state or a
PRNG key needs more than its class to be rebuilt. So each gets a class of its own.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import federated_language as fl
import jax

from tff_xla._src.base.types import PyTree

Children = list[tuple[str | None, PyTree]]  # Each with its name, if it has one.

_serial = itertools.count()
_RESERVED = frozenset(dir(fl.StructWithPythonType))


class Node:
    """The base of the classes made here."""

    original: type
    definition: Any  # A treedef of one level, or a PRNG implementation.

    @classmethod
    def rebuild(cls, children: Sequence[PyTree]) -> PyTree:
        return jax.tree.unflatten(cls.definition, children)


class _Key(Node):
    @classmethod
    def rebuild(cls, children: Sequence[PyTree]) -> PyTree:
        return jax.random.wrap_key_data(children[0], impl=cls.definition)


def is_key(value: Any) -> bool:
    """Tells whether `value` is an array of typed PRNG keys."""
    shaped = isinstance(value, jax.Array | jax.ShapeDtypeStruct)
    return shaped and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def open_node(value: PyTree) -> tuple[type[Node], Children] | None:
    """Returns the class and the named children of a pytree node, else `None`."""
    if is_key(value) and isinstance(value, jax.ShapeDtypeStruct):
        value = jax.numpy.zeros(value.shape, value.dtype)
    if is_key(value):
        container = _make_class(_Key, jax.Array, jax.random.key_impl(value), False)
        return container, [(None, jax.random.key_data(value))]
    kind: Any = type(value)
    if not jax.tree_util.is_tree_node(kind):
        return None
    visits = itertools.count()
    items, treedef = jax.tree.flatten_with_path(value, lambda _: next(visits) > 0)
    names = [getattr(key, "name", getattr(key, "key", None)) for (key,), _ in items]
    named = are_field_names(names)
    children = [(names[i] if named else None, x) for i, (_, x) in enumerate(items)]
    return _make_class(Node, kind, treedef, named), children


def are_field_names(names: Iterable[object]) -> bool:
    """Tells whether `fl` accepts all of `names` for the fields of a struct."""
    return all(isinstance(n, str) and n and n not in _RESERVED for n in names)


@functools.cache
def _make_class(base: type, original: type, definition: object, named: bool) -> type:
    # `fl` tells polymorphic instances apart by the name of the class alone.
    name = f"{original.__name__}_{next(_serial)}"
    members = {"original": original, "definition": definition}
    return type(name, (base, dict if named else tuple), members)
