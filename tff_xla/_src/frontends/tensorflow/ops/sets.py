"""Operations on sets, each of which is the last axis of a dense or sparse tensor.

Keras checks the shape of sample weights with these, so elements may be symbolic sizes.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tff_xla._src.base import errors
from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule, raw_rule
from tff_xla._src.frontends.tensorflow.values import Tensor, tensors
from tff_xla._src.values import structures

Sets = dict[tuple[int, ...], list[Any]]  # By the index of the other axes.
_WHAT = "the size of a set"


def _elements(x: Tensor) -> np.ndarray:
    return np.asarray(x) if structures.is_text(x) else tensors.symbolic(x, _WHAT)


def _dense(x: Tensor) -> tuple[Sets, tuple[int, ...]]:
    elements = _elements(x)
    shape = elements.shape[:-1]
    return {i: list(elements[i]) for i in np.ndindex(shape)}, shape


def _sparse(
    indices: Tensor, values: Tensor, shape: Tensor
) -> tuple[Sets, tuple[int, ...]]:
    sets: Sets = {}
    rows = tensors.static(indices, _WHAT).tolist()
    for index, x in zip(rows, _elements(values), strict=True):
        sets.setdefault(tuple(index[:-1]), []).append(x)
    return sets, tensors.integers(shape, _WHAT)[:-1]


def _has(items: list[Size], x: Size) -> bool:
    # One sure match settles it, even if other comparisons would vary.
    return x in items or any(tensors.same_size(x, y) for y in items)


def _order(x: Size, y: Size) -> int:
    if (less := tensors.decide(operator.lt, x, y)) is None:
        raise errors.NotCompilableError(f"it matters whether {x} is less than {y}")
    return -1 if less else 1


_OPERATIONS: dict[str, Callable[[list[Any], list[Any]], list[Any]]] = {
    "a-b": lambda a, b: [x for x in a if not _has(b, x)],
    "b-a": lambda a, b: [x for x in b if not _has(a, x)],
    "intersection": lambda a, b: [x for x in a if _has(b, x)],
    "union": lambda a, b: a + [x for x in b if not _has(a, x)],
}


@raw_rule(
    "DenseToDenseSetOperation",
    "DenseToSparseSetOperation",
    "SparseToSparseSetOperation",
    outputs=("result_indices", "result_values", "result_shape"),
)
def _operate(node: Node, *inputs: Tensor) -> tuple[Tensor, ...]:
    a, shape = _dense(inputs[0]) if len(inputs) < 6 else _sparse(*inputs[:3])
    b, other = _dense(inputs[1]) if len(inputs) == 2 else _sparse(*inputs[-3:])
    if shape != other:
        raise ValueError(f"Mismatched shapes {list(shape)} vs {list(other)}.")
    indices, values, widest = [], [], 0
    for index in sorted(a.keys() | b.keys()):
        found = _OPERATIONS[node["set_operation"]](a.get(index, []), b.get(index, []))
        distinct = sorted(set(found), key=functools.cmp_to_key(_order))
        indices += [(*index, i) for i in range(len(distinct))]
        values += distinct
        widest = max(widest, len(distinct))
    dtype = inputs[-1 if len(inputs) == 2 else -2].dtype
    make = np.array if dtype.kind == "O" else tensors.from_sizes
    return (
        np.array(indices, np.int64).reshape(-1, len(shape) + 1),
        make(values, dtype),
        np.array([*shape, widest], np.int64),
    )


@numpy_rule("SetSize")
def _size(node: Node, *sparse: np.ndarray) -> np.ndarray:
    sets, shape = _sparse(*sparse)
    sizes = np.zeros(shape, np.int32)
    for index, items in sets.items():
        sizes[index] = len(set(items))
    return sizes
