"""Recognises the small pieces of code that a kernel can do on its way."""

import math
from typing import NamedTuple

import numpy as np

from tff_xla._src.passes.graph import Node, Shape, Value

Limits = dict[int, Value]  # For some axes, the int32 scalar at which they end.


def scalar(value: Value) -> Value | None:
    """Returns the scalar that `value` is, or that fills it."""
    while node := value.made_by("broadcast_in_dim"):
        [value] = node.inputs
    return None if value.shape else value


def is_zero(value: Value) -> bool:
    """Tells whether it is known to be all zeros."""
    while node := value.made_by("broadcast_in_dim", "convert_element_type", "square"):
        [value] = node.inputs
    return value.literal and not np.any(value.array)


def masked(value: Value) -> tuple[Value, Limits]:
    """Looks through the zeros that padding puts beyond an array's true sizes."""
    node = _zeroing(value)
    limits = _limits(node.inputs[0]) if node else None
    return (node.inputs[2], limits) if node and limits else (value, {})


def _zeroing(value: Value) -> Node | None:
    node = value.made_by("select_n")
    return node if node and len(node.inputs) == 3 and is_zero(node.inputs[1]) else None


def _limits(keep: Value) -> Limits | None:
    if node := keep.made_by("and"):
        left, right = map(_limits, node.inputs)
        whole = all(value.shape == keep.shape for value in node.inputs)
        apart = left and right and left.keys().isdisjoint(right)
        return {**left, **right} if whole and apart else None  # type: ignore[dict-item]
    if node := keep.made_by("broadcast_in_dim"):
        [inner], axes = node.inputs, node.params["broadcast_dimensions"]
        limits = _limits(inner) or {}
        if any(inner.shape[i] != keep.shape[axes[i]] for i in limits):
            return None
        return {int(axes[i]): size for i, size in limits.items()}
    if (node := keep.made_by("lt")) and (iota := node.inputs[0].made_by("iota")):
        size = scalar(node.inputs[1])
        if size and size.aval.dtype == np.int32 and iota.output.shape == keep.shape:
            return {iota.params["dimension"]: size}
    return None


class Gate(NamedTuple):
    """The gradient of a ReLU: `where(x > 0, value, 0)`."""

    node: Node
    x: Value
    multiplies: bool  # Whether the 0 is `value * 0`, as in TensorFlow, which keeps NaN.

    @property
    def code(self) -> int:
        """As `Gating` in `csrc/vectors.h`."""
        return 1 + self.multiplies


def gate(value: Value) -> Gate | None:
    """Returns the gate that is the only use of `value`, if there is one."""
    user = next((user for user in value.users if user.name == "select_n"), None)
    if not user or len(user.inputs) != 3 or user.inputs[2] is not value:
        return None
    is_open, closed, _ = user.inputs
    product = closed.made_by("mul") if closed.users == [user] else None
    if product and value in product.inputs and is_zero(other(product, value)):
        users = [user, product]
    elif is_zero(closed):
        users = [user]
    else:
        return None
    x = _compared_with_zero(is_open.made_by("gt"))
    if not x or x.shape != value.shape or x.aval.dtype != np.float32:
        return None
    return Gate(user, x, len(users) > 1) if len(value.users) == len(users) else None


def copied(value: Value) -> Value:
    """Follows a result through reshapes and rounding, which a kernel does anyway."""
    while user := value.only_user(
        "reduce_sum", "reshape", "squeeze", "tff_xla_rounded"
    ):
        reorders = user.name == "reshape" and user.params["dimensions"] is not None
        if reorders or user.output.aval.size != value.aval.size:
            break
        value = user.output
    return value


def splitting(value: Value, axis: int, groups: int) -> Node | None:
    """Returns its only user, if that gives the groups along `axis` their own axis."""
    user = value.only_user("reshape")
    plain = user and user.params["dimensions"] is None
    fits = user and plain and user.output.shape == _split(value.shape, axis, groups)
    return user if fits else None


def merged(value: Value, axis: int, groups: int) -> tuple[Value, Shape] | None:
    """The converse: returns an array, and the order of its axes that was merged.

    `vmap` of a convolution merges its kernel's axes, and splits its result's.
    """
    if not (node := value.made_by("reshape")):
        return None
    [source] = node.inputs
    order = tuple(node.params["dimensions"] or range(len(source.shape)))
    if tuple(source.shape[i] for i in order) != _split(value.shape, axis, groups):
        return None
    while node := source.made_by("transpose"):
        order = tuple(node.params["permutation"][i] for i in order)
        [source] = node.inputs
    return source, order


def _split(shape: Shape, axis: int, groups: int) -> Shape:
    return *shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]


def _compared_with_zero(node: Node | None) -> Value | None:
    return (
        node.inputs[0]
        if node and node.name == "gt" and is_zero(node.inputs[1])
        else None
    )


def detach_relu(value: Value) -> Node | None:
    """Returns the node `max(value, 0)`, if nothing else needs `value`.

    The gradient asks whether `value > 0`. It is made to ask that of the maximum.
    """
    tests = [user for user in value.users if _compared_with_zero(user) is value]
    others = [user for user in value.users if user not in tests]
    if len(others) != 1 or (node := others[0]).name != "max":
        return None
    if not is_zero(other(node, value)) or node.output.shape != value.shape:
        return None
    if any(test.position < node.position for test in tests):
        return None
    for test in tests:
        test.read([node.output, test.inputs[1]])
    return node


def other(node: Node, value: Value) -> Value:
    """Returns the other one of a node's two operands."""
    return node.inputs[node.inputs[0] is value]


def bias(value: Value, shape: tuple[int, ...]) -> Value | None:
    """Returns the array that `value` repeats along the leading axes of `shape`."""
    repeated = (1,) * (len(shape) - len(value.shape)) + value.shape
    axes = list(range(len(shape) - len(value.shape), len(shape)))
    while node := value.made_by("broadcast_in_dim"):
        axes = [axes[i] for i in node.params["broadcast_dimensions"]]
        [value] = node.inputs
        sizes = dict(zip(axes, value.shape, strict=True))
        repeated = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    first = next((axis for axis, size in enumerate(repeated) if size != 1), None)
    if first is None or repeated[first:] != shape[first:] or axes != sorted(axes):
        return None
    if math.prod(repeated) == math.prod(shape):
        return None
    while node := value.made_by("reshape"):
        if node.params["dimensions"] is not None:
            break
        value = node.inputs[0]
    return value
