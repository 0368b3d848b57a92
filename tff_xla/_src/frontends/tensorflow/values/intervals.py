"""The least and the greatest value that a traced integer can have.

XLA needs a bound on each size. A count such as `tf.minimum(n, 10)`, or the sum of a
mask, has one, so it can be the limit of a range or the index of a list that grows.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.frontends.tensorflow.values import tensors
from tff_xla._src.frontends.tensorflow.values.tensors import Deferred, Sizes, Tensor
from tff_xla._src.passes.padding import symbols

Interval = tuple[float, float]  # Python's integers, or infinities.

_ANY = -math.inf, math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Bounded(Deferred):
    """Traced integers, each of which lies in the `interval`."""

    interval: Interval


def of(x: Tensor) -> Interval:
    """Returns an interval that holds all elements of a tensor."""
    if isinstance(x, Bounded):
        return x.interval
    if x.dtype.kind == "b":
        return 0, 1
    if x.dtype.kind not in "iu":
        return _ANY
    if isinstance(x, Sizes):
        return _hull(*map(_of_size, x.items.flat))
    if isinstance(x, np.ndarray) and x.size:
        return int(x.min()), int(x.max())
    return int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)


def within(x: Any, interval: Interval) -> Any:
    """Marks `x`, if it is a traced integer that cannot have overflowed."""
    if not isinstance(x, jax.core.Tracer | Deferred):
        return x
    limits = np.iinfo(x.dtype)
    if interval[0] < limits.min or interval[1] > limits.max:
        return x
    if isinstance(x, Deferred):
        return Bounded(x.tracer, x.compute, x.depth, interval)
    return Bounded(x, lambda: None, 1, interval)


def noted(op: str, inputs: Sequence[Any], x: Any) -> Any:
    """Returns the result `x` of an op, with the interval that the inputs give it."""
    if op not in _RULES or not tensors.is_number(x) or x.dtype.kind not in "iu":
        return x
    if isinstance(x, np.ndarray | Sizes) or any(x is given for given in inputs):
        return x
    low, high = interval = _RULES[op](*inputs)
    if interval == of(x):
        return x
    if not x.ndim and low == high and within(x, interval) is not x:
        return np.array(low, x.dtype)  # Such as the number of bins of a `bincount`.
    return within(x, interval)


def _of_size(size: Any) -> Interval:
    return symbols.extremes(size) if tensors.is_symbolic(size) else (int(size),) * 2


def _hull(*intervals: Interval) -> Interval:
    ends = list(itertools.chain(*intervals)) or [0]
    return min(ends), max(ends)


def _at_corners(fn: Callable[[Any, Any], Any]) -> Callable[..., Interval]:
    """For a function that is monotonic in each operand while the other is fixed."""

    def rule(x: Tensor, y: Tensor) -> Interval:
        return _hull(*((fn(a, b),) * 2 for a in of(x) for b in of(y)))

    return rule


def _quotient(x: Tensor, y: Tensor) -> Interval:
    return _at_corners(operator.floordiv)(x, y) if of(y)[0] > 0 else _ANY


def _remainder(x: Tensor, y: Tensor) -> Interval:
    low, high = of(y)
    return (0, high - 1) if low > 0 else _ANY


def _sum(x: Tensor, _: Tensor) -> Interval:
    most = math.prod(_of_size(size)[1] for size in x.shape)
    low, high = _hull(of(x), (0, 0))
    return low * most, high * most


def _extreme(x: Tensor, _: Tensor) -> Interval:
    """That of no elements is a limit of the dtype."""
    return of(x) if all(_of_size(size)[0] > 0 for size in x.shape) else _ANY


def _position(x: Tensor, _: Tensor) -> Interval:
    return 0, max((_of_size(size)[1] for size in x.shape), default=0)


def _drawn(*inputs: Tensor) -> Interval:
    low, high = of(inputs[-2])[0], of(inputs[-1])[1] - 1
    return (low, high) if low < high else _ANY


_GROUPS: dict[str, Callable[..., Interval]] = {
    "Add AddV2": _at_corners(operator.add),
    "Sub": _at_corners(operator.sub),
    "Mul": _at_corners(operator.mul),
    "Minimum": _at_corners(min),
    "Maximum": _at_corners(max),
    "FloorDiv": _quotient,
    "FloorMod": _remainder,
    "Cast ExpandDims Reshape Squeeze StridedSlice": lambda x, *_: of(x),
    "Select SelectV2": lambda _, x, y: _hull(of(x), of(y)),
    "Sum": _sum,
    "Max Min": _extreme,
    "ArgMax ArgMin": _position,
    "RandomUniformInt StatelessRandomUniformInt": _drawn,
    "StatelessRandomUniformIntV2": _drawn,
}
_RULES = {op: rule for ops, rule in _GROUPS.items() for op in ops.split()}
