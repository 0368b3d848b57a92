"""Arithmetic on shapes and other small integers, done while tracing.

These are shortcuts, which the evaluator tries before the general rule of an op. They
keep symbolic sizes symbolic, and spare a compilation for each constant.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Node
from tff_xla._src.frontends.tensorflow.graph.op_registry import shortcut
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors
from tff_xla._src.frontends.tensorflow.values.data_movement import move
from tff_xla._src.frontends.tensorflow.values.tensors import Sizes

Static = np.ndarray | Sizes

_MAX_ELEMENTS = 64

_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Abs": lambda x: jax.core.max_dim(x, -x),
    "Add": operator.add,
    "AddV2": operator.add,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Maximum": jax.core.max_dim,
    "Minimum": jax.core.min_dim,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COMPARISONS: dict[str, Callable[..., bool]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "NotEqual": operator.ne,
}
_LOGIC: dict[str, np.ufunc] = {
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
}
_REDUCTIONS: dict[str, Callable[..., Size]] = {
    "All": all,
    "Any": any,
    "Max": lambda xs: functools.reduce(jax.core.max_dim, xs),
    "Min": lambda xs: functools.reduce(jax.core.min_dim, xs),
    "Prod": math.prod,
    "Sum": sum,
}


def _are_small(*values: Static) -> bool:
    """Tells whether all are short tensors of signed integers or bools."""
    return all(
        x.dtype.kind in "ib" and math.prod(x.shape) <= _MAX_ELEMENTS for x in values
    )


def _elementwise(fn: Callable[..., object], *values: Static) -> np.ndarray | None:
    try:
        arrays = np.broadcast_arrays(*(tensors.symbolic(x, "") for x in values))
    except ValueError:
        return None
    items = map(fn, *(array.flat for array in arrays))
    return np.fromiter(items, object).reshape(arrays[0].shape)


def _tensor(items: np.ndarray | None, dtype: np.dtype) -> Static:
    if items is None or any(isinstance(x, int) and abs(x) >= 2**63 for x in items.flat):
        return NotImplemented
    return tensors.from_sizes(items, dtype)


@shortcut(*_ARITHMETIC)
def _arithmetic(node: Node, *values: Static) -> Static:
    if not _are_small(*values):
        return NotImplemented
    if node.op in ("FloorDiv", "FloorMod"):
        divisors = tensors.shape(values[1])
        if not all(tensors.decide(operator.gt, x, 0) for x in divisors):
            return NotImplemented
    return _tensor(_elementwise(_ARITHMETIC[node.op], *values), values[0].dtype)


@shortcut(*_COMPARISONS)
def _compare(node: Node, x: Static, y: Static) -> np.ndarray:
    if not _are_small(x, y):
        return NotImplemented
    items = _elementwise(lambda a, b: tensors.decide(_COMPARISONS[node.op], a, b), x, y)
    if items is None or None in items.flat:
        return NotImplemented
    return items.astype(bool)


@shortcut(*_LOGIC)
def _logic(node: Node, *values: np.ndarray) -> np.ndarray:
    return _LOGIC[node.op](*values)


@shortcut(*_REDUCTIONS)
def _reduce(node: Node, x: Static, axes: Static) -> Static:
    if not _are_small(x) or not isinstance(axes, np.ndarray):
        return NotImplemented
    if 0 in x.shape and node.op in ("Max", "Min"):
        return NotImplemented
    if any(not -x.ndim <= axis < x.ndim for axis in axes.flat):
        return NotImplemented
    reduced = sorted({int(axis) % x.ndim for axis in axes.flat})
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    counts = [math.prod(x.shape[axis] for axis in group) for group in (kept, reduced)]
    rows = tensors.symbolic(x, "").transpose(kept + reduced).reshape(counts)
    items = np.fromiter(map(_REDUCTIONS[node.op], rows), object)
    ones = [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    shape = ones if node["keep_dims"] else [x.shape[axis] for axis in kept]
    return _tensor(items.reshape(shape), x.dtype)


@shortcut("Cast")
def _cast(node: Node, x: Static) -> Static:
    dtype = node["DstT"]
    if isinstance(x, Sizes):
        wide = dtype in (np.int32, np.int64)
        return Sizes(x.items, dtype) if wide else NotImplemented
    if _are_small(x) and dtype.kind in "ibf" and dtype.itemsize != 2:
        return x.astype(dtype)
    return NotImplemented


@shortcut("Select", "SelectV2")
def _select(node: Node, condition: Static, x: Static, y: Static) -> Tensor:
    if not _are_small(condition, x, y) or (node.op == "Select" and x.ndim > 1):
        return NotImplemented
    return move(lambda xp, x, y: xp.where(condition, x, y), x, y)


@shortcut("GatherV2")
def _gather(node: Node, x: Static, indices: Any, axis: Static) -> Tensor:
    simple = x.ndim == 1 and isinstance(indices, np.ndarray) and not node["batch_dims"]
    if not (simple and _are_small(x, indices) and tensors.shape(axis) in [(0,), (-1,)]):
        return NotImplemented
    if np.any((indices < 0) | (indices >= x.shape[0])):
        return NotImplemented
    return move(lambda _, x: x[indices], x)


@shortcut("DynamicStitch")
def _stitch(node: Node, *values: Static) -> Static:
    indices, data = values[: len(values) // 2], values[len(values) // 2 :]
    pairs = list(zip(indices, data, strict=True))
    if not _are_small(*values) or any(
        not isinstance(i, np.ndarray) or i.shape != x.shape for i, x in pairs
    ):
        return NotImplemented
    items: dict[Size, Size] = {}
    for i, x in pairs:
        items.update(zip(tensors.shape(i), tensors.shape(x), strict=True))
    if set(items) != set(range(len(items))):
        return NotImplemented
    return tensors.from_sizes([items[i] for i in range(len(items))], data[0].dtype)
