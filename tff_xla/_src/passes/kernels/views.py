"""Arrays as an offset and strides into a buffer, so that no operand is copied."""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp

from tff_xla._src.passes.graph import Node, Shape, Value


@dataclasses.dataclass(frozen=True)
class View:
    """Element `i` is at `offset + sum(i * strides)` in `base`, which is row-major."""

    base: Value
    offset: int
    strides: tuple[int, ...]


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of an array whose last axis is contiguous."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def of(value: Value, repeats: bool = False) -> View:
    """Looks through the operations that only move or leave out elements.

    The kernel also widens bfloat16. XLA would keep a float32 copy of all the weights.
    With `repeats` it also looks through broadcasts, which give strides of 0.
    """
    moves = []
    while node := _move_to(value) or (repeats and value.made_by("broadcast_in_dim")):
        moves.append((node, value))
        value = node.inputs[0]
    view = View(value, 0, row_major(value.shape))
    for node, value in reversed(moves):
        view = _moved(node, value, view) or View(value, 0, row_major(value.shape))
    return view


def _move_to(value: Value) -> Node | None:
    if node := value.made_by("convert_element_type"):
        dtypes = node.inputs[0].aval.dtype, value.aval.dtype
        return node if dtypes == (jnp.bfloat16, jnp.float32) else None
    return value.made_by("reshape", "rev", "slice", "split", "squeeze", "transpose")


def _moved(node: Node, value: Value, view: View) -> View | None:
    shape, params = node.inputs[0].shape, node.params
    offset, strides = view.offset, list(view.strides)
    if node.name == "transpose":
        strides = [strides[axis] for axis in params["permutation"]]
    elif node.name == "broadcast_in_dim":
        kept = zip(params["broadcast_dimensions"], shape, strides, strict=True)
        moving = {axis: stride for axis, size, stride in kept if size > 1}
        strides = [moving.get(axis, 0) for axis in range(len(value.shape))]
    elif node.name == "rev":
        for axis in params["dimensions"]:
            offset += (shape[axis] - 1) * strides[axis]
            strides[axis] *= -1
    elif node.name == "slice":
        for axis, start in enumerate(params["start_indices"]):
            offset += start * strides[axis]
            strides[axis] *= params["strides"][axis] if params["strides"] else 1
    elif node.name == "split":
        before = params["sizes"][: node.outputs.index(value)]
        offset += sum(before) * strides[params["axis"]]
    else:
        reorders = node.name == "reshape" and params["dimensions"] is not None
        if reorders or (reshaped := _reshaped(shape, strides, value.shape)) is None:
            return None
        strides = reshaped
    return View(view.base, offset, tuple(strides))


def _reshaped(old: Shape, strides: Sequence[int], new: Shape) -> list[int] | None:
    """Returns the strides after a reshape, unless it must copy."""
    runs = [axis for axis in zip(old, strides, strict=True) if axis[0] != 1]
    result: list[int] = []
    size, stride = 1, 1  # What is left of the run of axes that is being handed out.
    for wanted in reversed(new):
        while size % wanted:
            more, next_stride = runs.pop()
            if size == 1:
                stride = next_stride
            elif next_stride != size * stride:
                return None
            size *= more
        result.insert(0, stride)
        size, stride = size // wanted, stride * wanted
    return result
