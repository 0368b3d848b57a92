"""Arithmetic on shapes and other small integers, done while tracing.

These are shortcuts, which the evaluator tries before the general rule of an op. They
keep symbolic sizes symbolic, and spare a compilation for each constant.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Node
from tff_xla._src.frontends.tensorflow.graph.op_registry import shortcut
from tff_xla._src.frontends.tensorflow.strings.string_tensors import each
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
# With `identity=None`, NumPy lets a function reduce several axes at once.
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "All": np.all,
    "Any": np.any,
    "Max": np.frompyfunc(jax.core.max_dim, 2, 1, identity=None).reduce,
    "Min": np.frompyfunc(jax.core.min_dim, 2, 1, identity=None).reduce,
    "Prod": np.prod,
    "Sum": np.sum,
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
    return each(fn, *arrays)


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
    reduced = tuple({int(axis) % x.ndim for axis in axes.flat})
    reduce = _REDUCTIONS[node.op]
    items = reduce(tensors.symbolic(x, ""), reduced, keepdims=node["keep_dims"])
    return _tensor(np.array(items, object), x.dtype)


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
