"""Arithmetic on shapes and other small integers, done while tracing.

It keeps symbolic sizes symbolic, and spares a compilation for each constant.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.values import data_movement, tensors

_MAX_ELEMENTS = 64

_ARITHMETIC: dict[str, Callable[..., Any]] = {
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
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterEqual": operator.ge,
    "Less": operator.lt,
    "LessEqual": operator.le,
    "NotEqual": operator.ne,
}
_LOGIC: dict[str, Callable[..., Any]] = {
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "All": all,
    "Any": any,
    "Max": lambda xs: functools.reduce(jax.core.max_dim, xs),
    "Min": lambda xs: functools.reduce(jax.core.min_dim, xs),
    "Prod": math.prod,
    "Sum": sum,
}


def _are_small(*values: Any) -> bool:
    """Tells whether all are short tensors of signed integers or bools."""
    return all(
        x.dtype.kind in "ib" and math.prod(x.shape) <= _MAX_ELEMENTS for x in values
    )


def _elementwise(fn: Callable[..., Any], *values: Any) -> np.ndarray | None:
    try:
        arrays = np.broadcast_arrays(*(tensors.symbolic(x, "") for x in values))
    except ValueError:
        return None
    items = map(fn, *(array.flat for array in arrays))
    return np.fromiter(items, object).reshape(arrays[0].shape)


def _tensor(items: np.ndarray | None, dtype: np.dtype) -> Any:
    if items is None or any(isinstance(x, int) and abs(x) >= 2**63 for x in items.flat):
        return NotImplemented
    return tensors.from_sizes(items, dtype)


@op_registry.shortcut(*_ARITHMETIC)
def _arithmetic(node: graphs.Node, *values: Any) -> Any:
    if not _are_small(*values):
        return NotImplemented
    if node.op in ("FloorDiv", "FloorMod"):
        divisors = tensors.shape(values[1])
        if not all(tensors.decide(operator.gt, x, 0) for x in divisors):
            return NotImplemented
    return _tensor(_elementwise(_ARITHMETIC[node.op], *values), values[0].dtype)


@op_registry.shortcut(*_COMPARISONS)
def _compare(node: graphs.Node, x: Any, y: Any) -> Any:
    if not _are_small(x, y):
        return NotImplemented
    items = _elementwise(lambda a, b: tensors.decide(_COMPARISONS[node.op], a, b), x, y)
    if items is None or None in items.flat:
        return NotImplemented
    return items.astype(bool)


@op_registry.shortcut(*_LOGIC)
def _logic(node: graphs.Node, *values: Any) -> Any:
    return _LOGIC[node.op](*values)


@op_registry.shortcut(*_REDUCTIONS)
def _reduce(node: graphs.Node, x: Any, axes: Any) -> Any:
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


@op_registry.shortcut("Cast")
def _cast(node: graphs.Node, x: Any) -> Any:
    dtype = node["DstT"]
    if isinstance(x, tensors.Sizes):
        wide = dtype in (np.int32, np.int64)
        return tensors.Sizes(x.items, dtype) if wide else NotImplemented
    if _are_small(x) and dtype.kind in "ibf" and dtype.itemsize != 2:
        return x.astype(dtype)
    return NotImplemented


@op_registry.shortcut("Select", "SelectV2")
def _select(node: graphs.Node, condition: Any, x: Any, y: Any) -> Any:
    if not _are_small(condition, x, y) or (node.op == "Select" and x.ndim > 1):
        return NotImplemented
    return data_movement.move(lambda xp, x, y: xp.where(condition, x, y), x, y)


@op_registry.shortcut("GatherV2")
def _gather(node: graphs.Node, x: Any, indices: Any, axis: Any) -> Any:
    simple = x.ndim == 1 and isinstance(indices, np.ndarray) and not node["batch_dims"]
    if (
        not simple
        or not _are_small(x, indices)
        or tensors.shape(axis) not in [(0,), (-1,)]
    ):
        return NotImplemented
    if np.any((indices < 0) | (indices >= x.shape[0])):
        return NotImplemented
    return data_movement.move(lambda _, x: x[indices], x)


@op_registry.shortcut("DynamicStitch")
def _stitch(node: graphs.Node, *values: Any) -> Any:
    indices, data = values[: len(values) // 2], values[len(values) // 2 :]
    pairs = list(zip(indices, data, strict=True))
    if not _are_small(*values) or any(
        not isinstance(i, np.ndarray) or i.shape != x.shape for i, x in pairs
    ):
        return NotImplemented
    items: dict[int, tensors.Size] = {}
    for i, x in pairs:
        items.update(zip(tensors.shape(i), tensors.shape(x), strict=True))
    if sorted(items) != list(range(len(items))):
        return NotImplemented
    return tensors.from_sizes([items[i] for i in range(len(items))], data[0].dtype)
