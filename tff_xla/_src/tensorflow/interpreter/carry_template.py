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

from tff_xla._src import errors, structures
from tff_xla._src.tensorflow.values import tensor_list, tensors


@dataclasses.dataclass(frozen=True)
class Varying:
    """A tensor of which only the type is known."""

    shape: tuple[tensors.Size, ...]
    dtype: np.dtype


def loosen(x: Any) -> Any:
    """Returns `Varying` for a tensor of numbers, and any other value as it is."""
    return Varying(x.shape, x.dtype) if tensors.is_number(x) else x


def avals(template: Any) -> list[jax.ShapeDtypeStruct]:
    """Lists the types of the arrays that fill the template."""
    varying = [x for x in jax.tree.leaves(template) if isinstance(x, Varying)]
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in varying]


def insert(template: Any, arrays: Sequence[Any]) -> Any:
    """Returns the value that has `arrays` in the template's gaps."""
    rest = iter(arrays)
    return jax.tree.map(
        lambda x: jnp.asarray(next(rest), x.dtype) if isinstance(x, Varying) else x,
        template,
    )


def extract(template: Any, value: Any) -> list[jax.Array]:
    """Lists the arrays that make `value` of the template."""
    if isinstance(template, Varying):
        if value is None:
            return [jnp.zeros(template.shape, template.dtype)]
        array = lax.convert_element_type(tensors.to_jax(value), template.dtype)
        if array.shape != template.shape:  # The one value of all rows of a list.
            array = jnp.broadcast_to(array, template.shape)
        return [array]
    if isinstance(template, tensor_list.Rows) and not isinstance(
        value, tensor_list.Rows
    ):
        return extract(template.array, value)
    if not _is_node(template):
        return []
    parts = _open(template)[0]
    given = [None] * len(parts) if value is None else _open(value)[0]
    return [x for pair in zip(parts, given, strict=True) for x in extract(*pair)]


def equal(a: Any, b: Any) -> bool:
    """Tells whether two templates are the same."""
    return tensors.same(jax.tree.structure(a), jax.tree.structure(b)) and all(
        map(tensors.same, jax.tree.leaves(a), jax.tree.leaves(b))
    )


def join(a: Any, b: Any, owner: tensor_list.Buffer | None = None) -> Any:
    """Returns the template that fits both; `owner` is the list whose slots they are."""
    if a is None and b is None:
        return None
    a, b = (b if a is None else a), (a if b is None else b)
    if isinstance(a, tensor_list.Buffer) and isinstance(b, tensor_list.Buffer):
        return _join_lists(a, b)
    if owner and (isinstance(a, tensor_list.Rows) or isinstance(b, tensor_list.Rows)):
        return tensor_list.Rows(join(_as_rows(a, owner), _as_rows(b, owner)))
    if _is_node(a) or _is_node(b):
        (xs, tree), (ys, other) = _open(a), _open(b)
        if tree != other:
            raise errors.NotCompilableError("a size in its control flow varies")
        return tree.unflatten(join(x, y, owner) for x, y in zip(xs, ys, strict=True))
    if not isinstance(a, Varying) and tensors.same(a, b):
        return a
    a, b = loosen(a), loosen(b)
    if not (isinstance(a, Varying) and isinstance(b, Varying)):
        what = "a string" if structures.is_text(a) else "a resource or a dataset"
        raise errors.NotCompilableError(f"its control flow changes {what}")
    if a != b:
        raise errors.NotCompilableError(
            f"its control flow changes {structures.describe(a)} "
            f"into {structures.describe(b)}"
        )
    return tensor_list.Rows(_as_rows(a, owner)) if owner else a


def _join_lists(a: tensor_list.Buffer, b: tensor_list.Buffer) -> tensor_list.Buffer:
    if (a.capacity, a.has_room) != (b.capacity, b.has_room):
        raise errors.NotCompilableError("its control flow resizes a tensor list")
    slots = [a.slots, b.slots]
    for x, other in ((a, b), (b, a)):
        empty = isinstance(x.length, np.ndarray) and x.length == 0
        if x.slots is None and not empty and other.slots is not None:
            slots = [tensor_list.Rows(loosen(_as_rows(other.slots, a))), other.slots]
    return a.but(length=join(a.length, b.length), slots=join(slots[0], slots[1], a))


def _as_rows(slot: Any, owner: tensor_list.Buffer) -> Any:
    if isinstance(slot, tensor_list.Rows):
        return slot.array
    return Varying((owner.room(), *slot.shape), slot.dtype)


def _is_node(x: Any) -> bool:
    return x is not None and jax.tree_util.is_tree_node(type(x))


def _open(x: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(x, is_leaf=lambda part: part is not x)
