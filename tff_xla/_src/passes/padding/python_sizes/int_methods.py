"""Makes a symbolic size act as the Python `int` that it stands for.

JAX answers `b == 1` with False and `bool(b % 2)` with True, whatever `b` is, and
computes `0.6 * b` in float32. JAX itself counts on that, builds every expression from
one class and has no hook. So we wrap that class's methods. They differ only for our
own symbols.
"""

import dis
import functools
import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat
from tff_xla._src.base.types import Size, SymbolicSize
from tff_xla._src.passes.padding import symbols
from tff_xla._src.passes.padding.python_sizes import callers, questions, reals
from tff_xla._src.passes.padding.python_sizes.callers import Caller

Method = Callable[..., Any]

_CONTAINS = dis.opmap["CONTAINS_OP"]
# For each inequality, the size that is at least 0 where it holds, or where it fails.
_MARGINS = {
    "ge": (operator.sub, True),
    "lt": (operator.sub, False),
    "le": (reals.swapped(operator.sub), True),
    "gt": (reals.swapped(operator.sub), False),
}


@functools.cache
def install() -> None:
    """Wraps the methods, once."""
    reals.install()
    cls: Any = compat.size_class()
    for name, (margin, holds) in _MARGINS.items():
        wrap = functools.partial(_inequality, margin, holds)
        compat.wrap_method(cls, f"__{name}__", wrap)
    for name in ("min", "rmin", "max", "rmax"):
        compat.wrap_method(cls, name, _extremum)
    for name, fn in reals.COMPARISONS.items():
        _wrap(cls, f"__{name}__", functools.partial(_compare, fn))
    for name, fn in (reals.ARITHMETIC | {"divmod": divmod}).items():
        _wrap(cls, f"__{name}__", functools.partial(_arithmetic, name, fn, False))
        _wrap(cls, f"__r{name}__", functools.partial(_arithmetic, name, fn, True))
    cls.__bool__ = lambda size: True  # As Python has it, for others' sizes.
    _wrap(cls, "__bool__", lambda _, size: _compare(operator.ne, cls.__ne__, size, 0))
    _wrap(cls, "__hash__", _hash)
    _wrap(cls, "__str__", _text)
    _wrap(cls, "__format__", _text)
    _wrap(cls, "__int__", lambda _, size: _value(size))
    _wrap(cls, "__deepcopy__", lambda _, size, memo: size)
    _add_missing(cls)
    compat.pose_as(cls, _apparent_class)
    compat.wrap_method(jax.core.Tracer, "__len__", _length)


def _is_ours(size: SymbolicSize) -> bool:
    return isinstance(size.scope, symbols.Scope)


def _wrap(cls: type, name: str, guard: Method) -> None:
    def guarded(original: Method) -> Method:
        def method(size: SymbolicSize, *args: object) -> object:
            if _is_ours(size) and callers.of(sys._getframe(1)) is not Caller.AWARE:
                return guard(original, size, *args)
            return original(size, *args)

        return method

    compat.wrap_method(cls, name, guarded)


def _inequality(margin: Method, holds: bool, original: Method) -> Method:
    """Decides more than JAX can, and notes the rest in case the trace fails by it."""

    def method(size: SymbolicSize, other: Size) -> object:
        try:
            return original(size, other)
        except core.InconclusiveDimensionOperation:
            if not _is_ours(size) or not _is_integer(other):
                raise
            difference = margin(size, other)
            if symbols.is_enumerable(difference):
                low, high = symbols.extremes(difference)
                if low >= 0 or high < 0:
                    return (low >= 0) == holds
            size.scope.doubts.append(difference)
            raise

    return method


def _extremum(original: Method) -> Method:
    def method(size: SymbolicSize, other: Size) -> Size:
        result = original(size, other)
        if _is_ours(size) and result is not size and result is not other:
            size.scope.doubts.append(other - size)
        return result

    return method


def _is_integer(x: object) -> bool:
    return symbols.is_symbolic(x) or isinstance(x, int | np.integer)


def _is_numeric(x: object) -> bool:
    return isinstance(x, numbers.Number | np.generic | np.ndarray | reals.Real)


def _value(size: SymbolicSize) -> int:
    return questions.ask(size.scope, int, size)


def _compare(fn: Method, original: Method, size: SymbolicSize, other: Any) -> object:
    if symbols.is_symbolic(other) and other.scope is not size.scope:
        return original(size, other)
    if _is_integer(other):
        low, high = symbols.extremes(difference := size - other)
        if low == high or low > 0 or high < 0:
            return fn(low, 0)
        if fn not in (operator.eq, operator.ne) and fn(low, 0) == fn(high, 0):
            return fn(low, 0)
        return questions.ask(size.scope, fn, difference, 0)
    if _is_numeric(other) or isinstance(other, jax.Array):
        return reals.calculate(size.scope, fn, size, other)
    return NotImplemented


def _arithmetic(
    name: str, fn: Method, reflected: bool, original: Method, *args: Any
) -> object:
    size, other = args[:2]
    operands = (other, size) if reflected else args
    if _is_integer(other) and name != "truediv":
        right = operands[1]
        if name in ("floordiv", "mod", "divmod") and symbols.is_symbolic(right):
            _compare(operator.eq, original, right, 0)  # Python raises at 0.
        if name != "pow" or (len(args) == 2 and isinstance(right, int) and right >= 0):
            return original(*args)
    elif not _is_integer(other) and not _is_numeric(other):
        return original(*args) if isinstance(other, jax.Array) else NotImplemented
    return reals.calculate(size.scope, fn, *operands)


def _hash(original: Method, size: SymbolicSize) -> int:
    # A set or a dict never calls `==` on a key with another hash.
    frame = sys._getframe(2)
    contains = frame.f_code.co_code[frame.f_lasti] == _CONTAINS
    if contains or callers.of(frame) is Caller.USER:
        return hash(_value(size))
    return original(size)


def _text(original: Method, size: SymbolicSize, *spec: str) -> str:
    if callers.of(sys._getframe(2)) is Caller.USER:
        return format(_value(size), *spec)
    return original(size, *spec)


def _add_missing(cls: type) -> None:
    """Adds those methods of `int` whose results are sizes too."""

    def add(name: str, fn: Method) -> None:
        def method(size: SymbolicSize, *args: object) -> object:
            if not _is_ours(size):
                raise TypeError(f"A symbolic size has no `{name}`.")
            return fn(size, *args)

        setattr(cls, name, method)

    for same in (operator.pos, math.ceil, math.floor, math.trunc):
        add(f"__{same.__name__}__", lambda size: size)
    add("__round__", lambda size, *to: round(_value(size), *to) if to else size)
    add("__abs__", lambda size: jax.core.max_dim(size, -size))
    add("__invert__", lambda size: -size - 1)
    add("__lshift__", lambda size, bits: size * (1 << bits))
    add("__rshift__", lambda size, bits: size // (1 << bits))
    add("__and__", _mask)


def _mask(size: SymbolicSize, bits: int) -> object:
    low_bits = type(bits) is int and bits >= 0 and not bits & (bits + 1)
    return size % (bits + 1) if low_bits else _value(size) & bits


def _apparent_class(size: SymbolicSize) -> type:
    """Makes `isinstance(size, int)` true in the user's code, and `np.isscalar` too."""
    user = _is_ours(size) and callers.of(sys._getframe(1)) is Caller.USER
    return int if user else type(size)


def _length(original: Method) -> Method:
    """`len` must return a true `int`, and its `TypeError` might be caught."""

    def method(array: jax.Array) -> Size:
        size = original(array)
        ours = symbols.is_symbolic(size) and _is_ours(size)
        if ours and callers.of(sys._getframe(1)) is Caller.USER:
            return _value(size)
        return size

    return method
