"""Python's arithmetic on sizes, where the result is no longer a size."""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat
from tff_xla._src.passes.padding import arrays, size_tables, symbols
from tff_xla._src.passes.padding.python_sizes import callers, questions

ARITHMETIC: dict[str, Callable[..., object]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "pow": pow,
}
COMPARISONS: dict[str, Callable[..., object]] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}

# NumPy and JAX round these alike in float32.
_ROUNDED = operator.add, operator.sub, operator.mul, operator.truediv


class Real:
    """A float such as `0.6 * size`. It is rounded only when it meets a JAX array."""

    def __init__(self, scope: symbols.Scope, table: size_tables.Table) -> None:
        self.scope, self.table = scope, table
        entry = table.values.flat[0]
        self._kind = type(entry)
        self.dtype = jax.dtypes.canonicalize_dtype(np.asarray(entry).dtype)
        self.aval = jax.core.ShapedArray(
            np.shape(entry), self.dtype, weak_type=self._kind is float
        )

    def dimension_as_value(self) -> jax.Array:
        """Returns it as a JAX array. A trace looks for a method of this name."""

        def value_of(name: str) -> jax.Array:
            with jax.enable_x64(False):
                return jnp.asarray(self.scope.symbol(name), np.int32)

        value = self.table.read(value_of, self.dtype)
        return arrays.cast(value, self.dtype, self.aval.weak_type)

    __jax_array__ = dimension_as_value

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *args: object, **kw: object
    ) -> object:
        if method != "__call__" or kw:
            raise questions.refuse(self.scope, self.table)
        return calculate(self.scope, ufunc, *args)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        user = callers.of(sys._getframe(1)) is callers.Caller.USER
        return self._kind if user else type(self)

    def __deepcopy__(self, memo: object) -> "Real":
        return self


class _RealArray(Real):
    """A NumPy array such as `np.arange(9) < size`. Only operators keep it a table."""

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise questions.refuse(self.scope, self.table)


def calculate(
    scope: symbols.Scope, fn: Callable[..., object], *operands: object
) -> object:
    """Returns what `fn` gives for the numbers that sizes and `Real`s stand for."""
    if any(isinstance(x, jax.Array) for x in operands):
        return fn(*map(to_array, operands))
    parts = [x.table if isinstance(x, Real) else x for x in operands]
    vectors = [x for x in parts if isinstance(x, np.ndarray) and x.ndim]
    float32 = vectors and all(x.dtype == np.float32 for x in vectors)
    if float32 and fn in _ROUNDED and _RealArray not in map(type, operands):
        return fn(*(jnp.asarray(to_array(x)) for x in operands))
    table = questions.compute(scope, fn, *parts)
    kinds = set(map(type, table.values.flat))
    if len(kinds) > 1:
        questions.ask(scope, lambda x: type(x).__name__, table)
    if issubclass(kind := kinds.pop(), np.ndarray):
        return _RealArray(scope, table)
    if issubclass(kind, float | np.floating):
        return Real(scope, table)
    return questions.answer(scope, table)


def to_array(x: Any) -> Any:
    """Turns a size or a `Real` into a JAX array, and leaves anything else."""
    is_number = symbols.is_symbolic(x) or isinstance(x, Real)
    return x.dimension_as_value() if is_number else x


def swapped(fn: Callable[..., object]) -> Callable[..., object]:
    """Returns an operator's reflection."""
    return lambda a, b: fn(b, a)


def _define(name: str, fn: Callable[..., object]) -> None:
    setattr(Real, name, lambda self, *args: calculate(self.scope, fn, self, *args))


def _define_question(name: str, fn: Callable[..., object]) -> None:
    setattr(Real, name, lambda x, *args: questions.ask(x.scope, fn, x.table, *args))


for _name, _fn in ARITHMETIC.items():
    _define(f"__{_name}__", _fn)
    _define(f"__r{_name}__", swapped(_fn))
for _name, _fn in COMPARISONS.items():
    _define(f"__{_name}__", _fn)
for _fn in (abs, round, operator.neg, operator.pos, math.ceil, math.floor, math.trunc):
    _define(f"__{_fn.__name__}__", _fn)
for _fn in (bool, int, float, hash, str, format):
    _define_question(f"__{_fn.__name__}__", _fn)
_define_question("is_integer", lambda x: x.is_integer())


def install() -> None:
    """Lets JAX's functions take a `Real`."""
    compat.accept_as_operand(Real)
    compat.accept_as_operand(_RealArray)
