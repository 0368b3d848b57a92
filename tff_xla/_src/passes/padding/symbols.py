"""Symbolic sizes: making them, finding them, and computing with them.

While a function is traced, each size that varies is a *symbol* of JAX's shape
polymorphism, and JAX derives the sizes of results as expressions of the symbols.
"""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import export
from jax.extend import core

from tff_xla._src.base import compat
from tff_xla._src.base.types import Size, SymbolicSize

if TYPE_CHECKING:
    from typing_extensions import TypeIs

TESTED = "Python code needs the value of a size"

_NAME = re.compile(r"n\d{9}_\d+")
_LARGEST_GRID = 2**20
_serial = itertools.count()


class Scope(export.SymbolicScope):
    """The symbols of one `expand` and of the calls inside it."""

    def __init__(self) -> None:
        super().__init__()
        self._serials: list[int] = []
        self.restart()

    def restart(self) -> None:
        self._drawn = 0
        # The symbols that Python code asked about, and where the answers change.
        self.tested: dict[str, set[int]] = {}
        self.doubts: list[Size] = []  # JAX could not tell whether these are negative.
        self.depth = 0  # How many traces with symbols are open.
        self.late_failure = False  # Transforming an inner call's jaxpr has failed.
        self.exact_inner_calls = False

    def new_size(self, sizes: range) -> Size:
        """Returns a size with a fresh symbol, which JAX knows to be among `sizes`."""
        if self._drawn == len(self._serials):
            self._serials.append(next(_serial))
        name = f"n{self._serials[self._drawn]:09}_{sizes[-1]}"
        self._drawn += 1
        # A scope's constraints are fixed when it is made, but inner calls come later.
        # So the bound is in the expression; a bound of 1 would fold the symbol away.
        size = jax.core.min_dim(self.symbol(name), max(sizes[-1], 2))
        return jax.core.max_dim(size, sizes[0])

    def symbol(self, name: str) -> Any:
        return export.symbolic_shape(name, scope=self)[0]

    @contextlib.contextmanager
    def tracing(self, names: Collection[str]) -> Iterator[None]:
        """Surrounds a trace, and fails it if it swallowed a question about `names`."""
        self.depth += bool(names)
        try:
            yield
        finally:
            self.depth -= bool(names)
        if not self.tested.keys().isdisjoint(names):
            raise core.InconclusiveDimensionOperation(TESTED)


_spare: list[Scope] = []


@contextlib.contextmanager
def borrowed_scope() -> Iterator[Scope]:
    """Lends a scope, whose symbols recur from one loan to the next.

    JAX keeps each trace of a `jit`ted function for ever, `jax.numpy`'s too. With new
    symbols for every computation, that cache would grow without end.
    """
    try:
        scope = _spare.pop()
    except IndexError:
        scope = Scope()
    if scope.tested:  # By a custom derivative that was traced after the loan.
        scope = Scope()
    yield scope
    if not scope.tested:  # A cached trace would not ask its question again.
        scope.restart()
        _spare.append(scope)


def is_symbolic(size: Any) -> "TypeIs[SymbolicSize]":
    return export.is_symbolic_dim(size)


def bound_of(name: str) -> int:
    """A symbol runs from 1 to this. Its name says so, since jaxprs outlive scopes."""
    return int(name.rpartition("_")[2])


def names_in(value: object) -> frozenset[str]:
    """Returns our symbols in a size, a shape, an aval or a primitive's parameter."""
    if is_symbolic(value):
        return _names_in_size(value)
    if isinstance(value, jax.core.AbstractValue):
        value = getattr(value, "shape", ())
    if isinstance(value, tuple | list):
        return frozenset().union(*[names_in(x) for x in value if type(x) is not int])
    return frozenset()


@functools.lru_cache(maxsize=1024)
def _names_in_size(size: Size) -> frozenset[str]:
    return frozenset(_NAME.findall(str(size)))


def describe(size: Size | str, label: Callable[[str], str]) -> str:
    """Prints a size or a message, with labels in the place of symbols."""
    text = re.sub(rf"min\(({_NAME.pattern}), \d+\)", r"\1", str(size))
    return _NAME.sub(lambda match: label(match[0]), text)


def substitute(value: Any, replace: Callable[[Size], Size]) -> Any:
    """Replaces each symbolic size in a shape, an aval or a primitive's parameter."""
    if not names_in(value):
        return value
    if is_symbolic(value):
        return replace(value)
    if isinstance(value, jax.core.ShapedArray):
        return value.update(shape=substitute(value.shape, replace))
    return getattr(value, "_make", type(value))(substitute(v, replace) for v in value)


def evaluate(size: Size, lookup: Callable[[str], Any], xp: ModuleType = np) -> Any:
    """Computes a size from its symbols' values, with NumPy or `jax.numpy`."""
    if not is_symbolic(size):
        return int(size)
    operations = {
        "floordiv": xp.floor_divide,
        "mod": xp.mod,
        "max": xp.maximum,
        "min": xp.minimum,
    }
    # JAX has no public way to evaluate an expression, and its own takes no grids.
    total = None
    for coefficient, term in compat.terms(size):
        factors = [coefficient] if coefficient != 1 or not term else []
        for factor, power in term:
            if factor.var is not None:
                value = lookup(factor.var)
            else:
                operands = (evaluate(o, lookup, xp) for o in factor.operands)
                value = operations[factor.operation](*operands)
            factors += [value] * power
        product = math.prod(factors[1:], start=factors[0])
        total = product if total is None else total + product
    return total


def magnitude(size: Size) -> int:
    """Bounds the absolute value of `size`, and of each step in computing it."""
    if not is_symbolic(size):
        return abs(int(size))

    def of_factor(factor: compat.Factor) -> int:
        if factor.var is not None:
            return bound_of(factor.var)
        return max(1, *map(magnitude, factor.operands))

    return sum(
        abs(coefficient) * math.prod(of_factor(f) ** p for f, p in term)
        for coefficient, term in compat.terms(size)
    )


def all_values(size: Size, limit: int | None = None) -> np.ndarray:
    """Returns an array with an axis for each symbol, in the order of their names."""
    names = sorted(names_in(size))
    dtype = np.int64 if magnitude(size) < 2**63 else object
    axes = [np.arange(1, (limit or bound_of(n)) + 1).astype(dtype) for n in names]
    with np.errstate(divide="ignore"):
        return evaluate(size, dict(zip(names, np.ix_(*axes), strict=True)).__getitem__)


def is_enumerable(size: Size) -> bool:
    """Tells whether `extremes` is exact, and not only a bound."""
    return math.prod(map(bound_of, names_in(size))) <= _LARGEST_GRID


@functools.lru_cache(maxsize=1024)
def extremes(size: Size, limit: int | None = None) -> tuple[int, int]:
    """Returns the least and the greatest value. They need not be at the bounds."""
    if not is_enumerable(size):
        return -_proven_bound(-size), _proven_bound(size)
    values = all_values(size, limit)
    return int(np.min(values)), int(np.max(values))


def _proven_bound(size: Size) -> int:
    low, high = -magnitude(size), magnitude(size)
    while low < high:
        middle = (low + high) // 2
        try:
            holds = size <= middle
        except core.InconclusiveDimensionOperation:
            holds = False
        low, high = (low, middle) if holds else (middle + 1, high)
    return high


def padded_size(size: Size, limit: int | None = None) -> int:
    """Returns the length of an axis that can hold `size`."""
    return max(extremes(size, limit)[1], 1) if is_symbolic(size) else int(size)
