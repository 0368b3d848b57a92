"""Tensor lists, which are behind `tf.TensorArray` and the gradients of loops.

Stepwise, a list is `Items`, a tuple of its elements. While tracing it is a `Buffer`,
whose arrays have a fixed capacity. The two have the same methods.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tff_xla._src.base import errors
from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.values import data_movement, intervals, tensors
from tff_xla._src.frontends.tensorflow.values.tensors import Tensor, to_jax
from tff_xla._src.passes import effects
from tff_xla._src.passes.padding import symbols
from tff_xla._src.values.sequences import columns

PartialShape = tuple[Size | None, ...] | None  # With `None` for what is unknown.

LONGEST = 2**16  # Of what has a bound in the place of a length.

_OUT_OF_RANGE = "An index is out of the range of a tensor list."
_UNBOUNDED = "a tensor list grows without a known bound"
_EMPTY = "Trying to pop from an empty list."
_FULL = "Tried to push item into a full list."


@dataclasses.dataclass(frozen=True, eq=False)
class TensorList:
    """What both forms have. No method changes a list."""

    dtype: np.dtype
    element_shape: PartialShape
    limit: int | None  # The most elements that may be pushed, or `None`.

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def _zeros(self, *hints: PartialShape) -> Tensor:
        """Returns an element that was never set."""
        shapes = [s for s in (self.element_shape, *hints) if s is not None]
        sizes: list[Any] = [
            next((n for n in axis if n is not None), None)
            for axis in zip(*shapes, strict=True)
        ]
        if not shapes or any(n is None for n in sizes):
            raise ValueError("The shape of a tensor list's elements is not known.")
        return data_movement.zeros(sizes, self.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Items(TensorList):
    """Elements of any shape and kind; `None` for those that were never set."""

    items: tuple[Any, ...] = ()

    @property
    def length(self) -> np.ndarray:
        return np.array(len(self.items), np.int32)

    def resized(self, size: Any) -> "Items":
        return self.replace(items=(self.items + (None,) * size)[:size])

    def bounded_length(self) -> np.ndarray:
        return self.length

    def holding(self, index: Any) -> "Items":
        return self.resized(max(int(index) + 1, len(self.items)))

    def filled(self, x: Tensor) -> "Items":
        rows = np.asarray(x)
        return self.replace(items=tuple(rows[i, ...] for i in range(len(rows))))

    def get(self, index: Any, hint: PartialShape) -> Any:
        effects.check(0 <= int(index) < len(self.items), _OUT_OF_RANGE)
        if (item := self.items[int(index)]) is not None:
            return item
        return self._zeros(hint, *[x.shape for x in self.items if x is not None][:1])

    def set(self, index: Any, item: Any) -> "Items":
        effects.check(0 <= (i := int(index)) < len(self.items), _OUT_OF_RANGE)
        return self.replace(items=(*self.items[:i], item, *self.items[i + 1 :]))

    def push(self, item: object) -> "Items":
        effects.check(len(self.items) != self.limit, _FULL)
        return self.replace(items=(*self.items, item))

    def pop(self, hint: PartialShape) -> tuple["Items", Any]:
        effects.check(bool(self.items), _EMPTY)
        return self.replace(items=self.items[:-1]), self.get(len(self.items) - 1, hint)

    def stack(self, hint: PartialShape) -> Array:
        if not self.items:
            return np.asarray(self._zeros(hint))[None][:0]
        return np.stack([self.get(i, hint) for i in range(len(self.items))])

    def zeros_like(self) -> "Items":
        return self.replace(items=tuple(map(zeros_like, self.items)))

    def plus(self, other: "Items") -> "Items":
        pairs = zip(self.items, other.items, strict=True)
        return self.replace(items=tuple(add(a, b) for a, b in pairs))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """One tensor of each element of a `Buffer`, stacked."""

    array: Any


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Buffer(TensorList):
    """`slots` is like one element, with `Rows` for each tensor that differs by element.

    The gradient of a loop pushes shapes and weights in each step. So they stay known,
    and are stored once. While `slots` is `None`, all elements are zero.
    """

    capacity: Size | None = None
    has_room: bool = False  # Whether every push is sure to fit the capacity.
    is_reserved: bool = False  # The same for every write; see `interpreter/growth.py`.
    length: Any = dataclasses.field(default_factory=lambda: np.array(0, np.int32))
    slots: Any = None
    only: tuple[Any, Any] | None = None  # The index and item, if all others are zero.

    def tree_flatten(self) -> tuple[Any, Any]:
        room = self.capacity, self.has_room, self.is_reserved
        return (self.length, self.slots), (
            self.dtype,
            self.element_shape,
            self.limit,
            *room,
        )

    @classmethod
    def tree_unflatten(cls, fixed: Any, children: Any) -> "Buffer":
        return cls(*fixed, *children)

    def replace(self, **changes: Any) -> Self:
        return super().replace(**{"only": None, **changes})

    def room(self) -> Size:
        """Returns the capacity, for code that needs one."""
        if self.capacity is None:
            raise errors.NotCompilableError(_UNBOUNDED)
        return self.capacity

    def resized(self, size: Any) -> "Buffer":
        slots = None
        if self.slots is not None:
            kept = self.stack(None)[:size]
            spare = jnp.zeros((size - kept.shape[0], *kept.shape[1:]), kept.dtype)
            slots = Rows(jnp.concatenate([kept, spare]))
        length = tensors.from_sizes(size, np.int32)
        room = {"capacity": size, "has_room": False, "is_reserved": False}
        return self.replace(**room, length=length, slots=slots)

    def bounded_length(self) -> Tensor:
        """Returns the length, which is at most the capacity."""
        if self.capacity is None:
            return self.length
        return intervals.within(self.length, (0, symbols.padded_size(self.capacity)))

    def with_capacity(self, capacity: int, is_reserved: bool) -> "Buffer":
        """Returns the same elements, with zeros in all further slots."""
        slots = None
        if self.slots is not None:
            rows = self._rows(None)
            held = lax.iota(np.int32, rows.shape[0])
            places = jnp.where(held < to_jax(self.length), held, capacity)
            blank = jnp.zeros((capacity, *rows.shape[1:]), rows.dtype)
            slots = Rows(blank.at[places].set(rows, mode="drop"))
        room = {"capacity": capacity, "has_room": False, "is_reserved": is_reserved}
        return self.replace(**room, slots=slots)

    def holding(self, index: Tensor) -> "Buffer":
        """Returns the list, made long enough to have an element at `index`."""
        is_static = tensors.is_static(index) and tensors.is_static(self.length)
        if is_static and not self.is_reserved:
            size = tensors.size(index) + 1
            return self.resized(size) if size > tensors.size(self.length) else self
        grown = self
        if not self.is_reserved:
            most = max(
                intervals.of(index)[1] + 1, intervals.of(self.bounded_length())[1]
            )
            if most > LONGEST:
                raise errors.NotCompilableError(_UNBOUNDED)
            grown = self.with_capacity(int(most), is_reserved=False)
        xp, (index, length) = tensors.namespace(index, self.length)
        effects.check(index < grown.room(), _OUT_OF_RANGE)
        return grown.replace(length=xp.asarray(xp.maximum(length, index + 1)))

    def filled(self, x: Tensor) -> "Buffer":
        return self.resized(x.shape[0]).replace(slots=Rows(to_jax(x)))

    def _checked(self, index: Tensor) -> Array:
        _, (index, length) = tensors.namespace(index, self.length)
        effects.check((index >= 0) & (index < length), _OUT_OF_RANGE)
        return index

    def get(self, index: Any, hint: PartialShape) -> Any:
        return self._read(self._checked(index), hint)

    def _read(self, index: Array | int, hint: PartialShape) -> Any:
        def read(slot: Any) -> Any:
            return columns.row(slot.array, index) if isinstance(slot, Rows) else slot

        return self._zeros(hint) if self.slots is None else _map_slots(read, self.slots)

    def _written(self, slot: Rows | Tensor | None, index: Array, item: object) -> Rows:
        if not tensors.is_number(item):
            raise errors.NotCompilableError("a tensor list holds strings or lists")
        if isinstance(slot, Rows):
            rows = slot.array
        else:
            one = jnp.zeros(item.shape, item.dtype) if slot is None else slot
            rows = jnp.broadcast_to(to_jax(one), (self.room(), *one.shape))
        if rows.shape[1:] != item.shape:
            raise errors.NotCompilableError("a tensor list's elements differ in shape")
        return Rows(
            lax.dynamic_update_index_in_dim(
                rows, to_jax(item), index, 0, allow_negative_indices=False
            )
        )

    def set(self, index: Any, item: Any) -> "Buffer":
        index = self._checked(index)
        only = (index, item) if self.slots is None else None
        return self.replace(slots=self._written(self.slots, index, item), only=only)

    def push(self, item: object) -> "Buffer":
        xp, (length,) = tensors.namespace(self.length)
        if self.limit is not None:
            effects.check(length < self.limit, _FULL)
        if not self.has_room:
            size = tensors.size(self.length, "the length of a tensor list")
            return self.resized(size + 1).set(length, item)

        def write(slot: Any, x: Any) -> Any:
            return slot if tensors.same(slot, x) else self._written(slot, length, x)

        if any(isinstance(x, Buffer) for x in jax.tree.leaves(item, is_list)):
            raise errors.NotCompilableError("a tensor list holds lists")
        if xp is np and length == 0:
            slots = item
        elif self.slots is None:
            slots = jax.tree.map(lambda x: write(None, x), item)
        else:
            slots = _map_slots(write, self.slots, item)
        return self.replace(length=xp.asarray(length + 1), slots=slots)

    def pop(self, hint: PartialShape) -> tuple["Buffer", Any]:
        xp, (length,) = tensors.namespace(self.length)
        effects.check(length > 0, _EMPTY)
        last = xp.asarray(length - 1)
        return self.replace(length=last), self._read(last, hint)

    def stack(self, hint: PartialShape) -> Array:
        length = tensors.size(self.length, "the length of a tensor list")
        if isinstance(self.slots, Rows):
            return self.slots.array[:length]
        one = to_jax(self._read(0, hint))
        return jnp.broadcast_to(one, (length, *one.shape))

    def _rows(self, hint: PartialShape) -> jax.Array:
        if isinstance(self.slots, Rows):
            return self.slots.array
        one = to_jax(self._read(0, hint))
        return jnp.broadcast_to(one, (self.room(), *one.shape))

    def all_rows(self, hint: PartialShape) -> jax.Array:
        """Returns a row for each slot, of which the first `length` are the elements."""
        capacity = symbols.padded_size(self.room())
        return self.with_capacity(capacity, is_reserved=False)._rows(hint)

    def zeros_like(self) -> "Buffer":
        if not isinstance(self.slots, Rows):
            return self.replace(slots=zeros_like(self.slots))
        return self.replace(slots=Rows(jnp.zeros_like(self.slots.array)))

    def plus(self, other: "Buffer") -> "Buffer":
        if self.slots is None or other.slots is None:
            return other if self.slots is None else self
        if self.only and not other.only:
            return other.plus(self)
        if other.only:  # The gradient of a read, which must not cost the whole list.
            index, item = other.only
            total = add(self._read(index, None), item)
            return self.replace(slots=self._written(self.slots, index, total))
        return self.replace(slots=None).filled(self.stack(None) + other.stack(None))


AnyList = Items | Buffer


def _map_slots(fn: Callable[..., Any], slots: Any, *rest: Any) -> Any:
    return jax.tree.map(fn, slots, *rest, is_leaf=lambda x: isinstance(x, Rows))


def is_list(x: object) -> bool:
    """Tells whether `x` is a tensor list."""
    return isinstance(x, TensorList)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Optional:
    """Tensors that may be missing: a list of at most one element."""

    has_value: Array
    values: Sequence[Any] | None

    def zeros_like(self) -> "Optional":
        values = self.values and list(map(zeros_like, self.values))
        return Optional(self.has_value, values)

    def plus(self, other: "Optional") -> "Optional":
        if self.values is None or other.values is None:
            return other if self.values is None else self
        return Optional(self.has_value, list(map(add, self.values, other.values)))


def zeros_like(x: Any) -> Any:
    """Returns the zero gradient of a tensor, a list or an optional."""
    if isinstance(x, Items | Buffer | Optional):
        return x.zeros_like()
    return None if x is None else data_movement.zeros(x.shape, x.dtype)


def add(a: Any, b: Any) -> Any:
    """Adds two gradients; `None` is zero."""
    if a is None or b is None:
        return b if a is None else a
    if tensors.is_number(a):
        xp, (a, b) = tensors.namespace(a, b)
        return xp.asarray(a + b)
    return a.plus(b)
