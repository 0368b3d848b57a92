"""What several values have in common, so that XLA carries only the rest.

A template is a value with `Varying` in place of some tensors. What is left, such as
shapes, strings and handles, stays known across branches and loops. `None` stands for
a value that nobody reads, and fits any template.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tff_xla._src.base import errors
from tff_xla._src.base.types import PyTree, Shape
from tff_xla._src.frontends.tensorflow.values import tensors, to_jax
from tff_xla._src.frontends.tensorflow.values.tensor_list import Buffer, Rows
from tff_xla._src.passes.padding import symbols
from tff_xla._src.values import structures


@dataclasses.dataclass(frozen=True)
class Varying:
    """A tensor of which only the type is known."""

    shape: Shape
    dtype: np.dtype


def abstract(x: object) -> object:
    """Returns `Varying` for a tensor of numbers, and any other value as it is."""
    return Varying(x.shape, x.dtype) if tensors.is_number(x) else x


def avals(template: PyTree) -> list[jax.ShapeDtypeStruct]:
    """Lists the types of the arrays that fill the template."""
    varying = [x for x in jax.tree.leaves(template) if isinstance(x, Varying)]
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in varying]


def insert(template: PyTree, arrays: Sequence[ArrayLike]) -> PyTree:
    """Returns the value that has `arrays` in the template's gaps."""
    rest = iter(arrays)
    return jax.tree.map(
        lambda x: jnp.asarray(next(rest), x.dtype) if isinstance(x, Varying) else x,
        template,
    )


def extract(template: PyTree, value: PyTree) -> list[jax.Array]:
    """Lists the arrays that make `value` of the template."""
    if isinstance(template, Varying):
        if value is None:
            return [jnp.zeros(template.shape, template.dtype)]
        array = lax.convert_element_type(to_jax(value), template.dtype)
        if array.shape != template.shape:  # The one value of all rows of a list.
            array = jnp.broadcast_to(array, template.shape)
        return [array]
    if isinstance(template, Rows) and not isinstance(value, Rows):
        return extract(template.array, value)
    if not _is_node(template):
        return []
    if isinstance(value, Buffer) and template.is_reserved and not value.is_reserved:
        value = value.with_capacity(template.capacity, is_reserved=True)
    parts = _open(template)[0]
    given = [None] * len(parts) if value is None else _open(value)[0]
    return [x for pair in zip(parts, given, strict=True) for x in extract(*pair)]


def equal(a: PyTree, b: PyTree) -> bool:
    """Tells whether two templates are the same."""
    (xs, tree), (ys, other) = jax.tree.flatten(a), jax.tree.flatten(b)
    return tensors.same(tree, other) and all(map(tensors.same, xs, ys))


def join(a: PyTree, b: PyTree, owner: Buffer | None = None) -> PyTree:
    """Returns the template that fits both; `owner` is the list whose slots they are."""
    if a is None and b is None:
        return None
    a, b = (b if a is None else a), (a if b is None else b)
    if isinstance(a, Buffer) and isinstance(b, Buffer):
        return _join_lists(a, b)
    if owner and (isinstance(a, Rows) or isinstance(b, Rows)):
        return Rows(join(_as_rows(a, owner), _as_rows(b, owner)))
    if _is_node(a) or _is_node(b):
        (xs, tree), (ys, other) = _open(a), _open(b)
        if tree != other:
            raise errors.NotCompilableError("a size in its control flow varies")
        return tree.unflatten(join(x, y, owner) for x, y in zip(xs, ys, strict=True))
    if not isinstance(a, Varying) and tensors.same(a, b):
        return a
    a, b = abstract(a), abstract(b)
    if not (isinstance(a, Varying) and isinstance(b, Varying)):
        what = "a string" if structures.is_text(a) else "a resource or a dataset"
        raise errors.NotCompilableError(f"its control flow changes {what}")
    if a != b:
        raise errors.NotCompilableError(
            f"its control flow changes {structures.describe(a)} "
            f"into {structures.describe(b)}"
        )
    return Rows(_as_rows(a, owner)) if owner else a


def _join_lists(a: Buffer, b: Buffer) -> Buffer:
    if a.is_reserved != b.is_reserved:  # AutoGraph reduces the states of a `scan`.
        wide, other = (a, b) if a.is_reserved else (b, a)
        fits = symbols.padded_size(other.room()) <= wide.room()
        if fits and isinstance(wide.slots, Rows):
            return jax.tree.map(abstract, wide)
    if (a.capacity, a.has_room, a.is_reserved) != (
        b.capacity,
        b.has_room,
        b.is_reserved,
    ):
        raise errors.NotCompilableError("its control flow resizes a tensor list")
    slots = [a.slots, b.slots]
    for x, other in ((a, b), (b, a)):
        empty = isinstance(x.length, np.ndarray) and x.length == 0
        if x.slots is None and not empty and other.slots is not None:
            slots = [Rows(abstract(_as_rows(other.slots, a))), other.slots]
    return a.replace(length=join(a.length, b.length), slots=join(slots[0], slots[1], a))


def _as_rows(slot: Any, owner: Buffer) -> Any:
    if isinstance(slot, Rows):
        return slot.array
    return Varying((owner.room(), *slot.shape), slot.dtype)


def _is_node(x: object) -> bool:
    return x is not None and jax.tree_util.is_tree_node(type(x))


def _open(x: PyTree) -> tuple[list[PyTree], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(x, is_leaf=lambda part: part is not x)
