"""Follows the examples' gradients to their norms and sums, through what keeps the form.

That is whatever moves the elements of each example, scales it or masks it as a whole.
Any other use needs the gradients themselves, as the sum of a weight's two uses does.
"""

import dataclasses
import enum
import heapq
import math
from typing import NamedTuple

from tff_xla._src.passes import patterns
from tff_xla._src.passes.clipping.products import Product
from tff_xla._src.passes.graph import Node, Shape, Value

_RESHAPES = "broadcast_in_dim", "copy", "reshape", "squeeze"


class Kind(enum.Enum):
    """What a value holds of the gradients."""

    ELEMENTS = enum.auto()
    MAGNITUDES = enum.auto()
    SQUARES = enum.auto()
    NORMS = enum.auto()  # Squared.
    SUM = enum.auto()


class Move(NamedTuple):
    """Of one example's gradient: a transposition, and then a reshape."""

    order: Shape
    shape: Shape


@dataclasses.dataclass(frozen=True)
class Form:
    """How a value follows from the product."""

    kind: Kind
    axis: int  # That of the examples.
    moves: tuple[Move, ...]
    # The last node that scaled or masked the examples. Moves leave them as they are.
    weighted_by: Node | None = dataclasses.field(default=None, compare=False)


def forms(product: Product) -> dict[Value, Form] | None:
    """Describes all that is made of a product, if it ends in norms and maybe sums."""
    first = Move(product.order, _without(product.value.shape, product.axis))
    found = {product.value: Form(Kind.ELEMENTS, product.axis, (first,))}
    pending = {user.position: user for user in product.value.users}
    places = sorted(pending)
    while places:
        node = pending[heapq.heappop(places)]
        if (form := _after(node, found)) is None:
            return None
        found[node.output] = form
        for user in node.output.users if _is_stored(form) else ():
            if user.position not in pending:
                pending[user.position] = user
                heapq.heappush(places, user.position)
    return found if any(form.kind is Kind.NORMS for form in found.values()) else None


def stored(node: Node, found: dict[Value, Form]) -> list[Value]:
    """Returns the inputs that have an element for each of the gradients'."""
    return [x for x in node.inputs if x in found and _is_stored(found[x])]


def for_each_example(value: Value, axis: int | None) -> Value | None:
    """Returns the one number, or those along `axis`, that `value` repeats."""
    while node := value.made_by("broadcast_in_dim"):
        axes = list(node.params["broadcast_dimensions"])
        value, axis = node.inputs[0], axes.index(axis) if axis in axes else None
    return value if math.prod(_without(value.shape, axis)) == 1 else None


def _is_stored(form: Form) -> bool:
    return form.kind not in (Kind.NORMS, Kind.SUM)


def _after(node: Node, found: dict[Value, Form]) -> Form | None:
    """Returns the form of a node's result, or `None` if it needs the gradients."""
    if node.run or len(node.outputs) != 1:
        return None
    x, *more = own = stored(node, found)
    form, others = found[x], [value for value in node.inputs if value not in own]
    if node.output.aval.dtype != x.aval.dtype or any(found[y] != form for y in more):
        return None
    twice = bool(more) and found[more[0]].weighted_by is form.weighted_by
    weighted = dataclasses.replace(form, weighted_by=node)
    if node.name == "transpose":
        return _transposed(form, x.shape, node.params["permutation"])
    if node.name in _RESHAPES:
        return _reshaped(form, node)
    if node.name == "reduce_sum":
        return _summed(form, x.shape, node.params["axes"])
    if node.name == "dot_general":
        if form.kind is not Kind.ELEMENTS:
            return None
        return _dotted(form, node) if twice else _weighted_sum(weighted, node, others)
    if node.output.shape != x.shape:
        return None
    if node.name == "add":
        return form if others and patterns.is_zero(others[0]) else None
    squares = node.name == "integer_pow" and node.params["y"] == 2
    if squares or node.name == "square" or (node.name == "mul" and twice):
        squared = dataclasses.replace(form, kind=Kind.SQUARES)
        return None if form.kind is Kind.SQUARES else squared
    if node.name == "select_n":
        whole = for_each_example(node.inputs[0], form.axis)
        return weighted if whole and all(map(patterns.is_zero, others[1:])) else None
    if form.kind is not Kind.ELEMENTS:
        return None
    if node.name == "abs":
        return dataclasses.replace(form, kind=Kind.MAGNITUDES)
    scales = node.name == "mul" or (node.name == "div" and x is node.inputs[0])
    whole = for_each_example(others[0], form.axis) if scales and others else None
    return weighted if whole else None


def _transposed(form: Form, shape: Shape, permutation: Shape) -> Form:
    others = [axis for axis in permutation if axis != form.axis]
    order = tuple(axis - (axis > form.axis) for axis in others)
    move = Move(order, tuple(shape[axis] for axis in others))
    axis = list(permutation).index(form.axis)
    return dataclasses.replace(form, axis=axis, moves=(*form.moves, move))


def _reshaped(form: Form, node: Node) -> Form | None:
    old, new = node.inputs[0].shape, node.output.shape
    if node.name == "reshape" and node.params["dimensions"] is not None:
        return None
    spread = list(node.params.get("broadcast_dimensions", ()))
    if math.prod(old) != math.prod(new) or spread != sorted(spread):
        return None
    for axis, size in enumerate(new):
        before = math.prod(new[:axis])
        if (before, size) == (math.prod(old[: form.axis]), old[form.axis]):
            last = form.moves[-1]._replace(shape=_without(new, axis))
            return dataclasses.replace(form, axis=axis, moves=(*form.moves[:-1], last))
    return None


def _summed(form: Form, shape: Shape, axes: Shape) -> Form | None:
    count = math.prod(shape[axis] for axis in axes if axis != form.axis)
    if form.axis in axes:
        fits, kind = form.kind is Kind.ELEMENTS and count == 1, Kind.SUM
    else:
        whole = count == math.prod(_without(shape, form.axis))
        fits, kind = form.kind is Kind.SQUARES and whole, Kind.NORMS
    return dataclasses.replace(form, kind=kind) if fits else None


def _dotted(form: Form, node: Node) -> Form | None:
    """Recognises a squared norm as the dot product of a gradient with itself."""
    summed, batch = (list(map(tuple, n)) for n in node.params["dimension_numbers"])
    whole = summed[0] == summed[1] and len(summed[0]) == len(node.inputs[0].shape) - 1
    fits = whole and batch == [(form.axis,)] * 2
    return dataclasses.replace(form, kind=Kind.NORMS) if fits else None


def _weighted_sum(form: Form, node: Node, others: list[Value]) -> Form | None:
    if [(len(x.shape), x.aval.dtype) for x in others] != [(1, node.output.aval.dtype)]:
        return None
    summed = node.params["dimension_numbers"][0][node.inputs[0] is others[0]]
    fits = tuple(summed) == (form.axis,)
    return dataclasses.replace(form, kind=Kind.SUM) if fits else None


def _without(shape: Shape, axis: int | None) -> Shape:
    return tuple(size for i, size in enumerate(shape) if i != axis)
