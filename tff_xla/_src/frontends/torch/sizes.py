"""Evaluates PyTorch's expressions of sizes on JAX's sizes, which may be symbolic.

An export records each question that the code asked about a size, as a *guard*. Where a
guard's answer differs between sizes that JAX's symbol stands for, the trace fails, and
`passes.padding` repeats it for each range of sizes with one answer.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import sympy

from tff_xla._src.base.types import Size
from tff_xla._src.passes.padding import symbols
from tff_xla._src.passes.padding.python_sizes import questions, reals

Sizes = Mapping[sympy.Symbol, Size]

# By the names of SymPy's and PyTorch's classes: what JAX's sizes can do themselves.
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": jax.core.max_dim,
    "Min": jax.core.min_dim,
}


def evaluate(expression: sympy.Basic, sizes: Sizes) -> Any:
    """Returns a Python number or `bool`, a symbolic size, or a scalar array."""
    if (size := _as_size(expression, sizes)) is not None:
        return size
    names = tuple(sorted(expression.free_symbols, key=str))
    values = [sizes[name] for name in names]
    fn = functools.partial(_value, expression, names)
    if (symbolic := next(filter(symbols.is_symbolic, values), None)) is None:
        return fn(*values)
    if isinstance(expression, sympy.logic.boolalg.Boolean):
        return questions.ask(symbolic.scope, fn, *values)
    return reals.to_array(reals.calculate(symbolic.scope, fn, *values))


def _as_size(expression: sympy.Basic, sizes: Sizes) -> Size | None:
    if expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return sizes[expression]
    parts: list[Any] = [_as_size(part, sizes) for part in expression.args]
    if any(part is None for part in parts):
        return None
    if expression.is_Pow and isinstance(parts[1], int) and parts[1] > 0:
        return math.prod([parts[0]] * parts[1])
    fn = _ON_SIZES.get(type(expression).__name__)
    return functools.reduce(fn, parts) if fn else None


@functools.lru_cache(maxsize=2**16)
def _value(
    expression: sympy.Basic, names: tuple[sympy.Symbol, ...], *values: int
) -> bool | int | float:
    known = dict(zip(names, map(sympy.Integer, values), strict=True))
    result = sympy.sympify(expression.xreplace(known))
    if result.is_Boolean:
        return bool(result)
    return int(result) if expression.is_integer else float(result)
