"""Answers what Python asks about sizes, or notes where the answer changes.

The trace then fails, and `cases` repeats it for each range that has one answer.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import core

from tff_xla._src.base import errors
from tff_xla._src.base.types import Size
from tff_xla._src.passes.padding import size_tables, symbols


def ask(scope: symbols.Scope, fn: Callable[..., object], *operands: object) -> Any:
    """Returns `fn(*operands)` if that is the same for all sizes, and raises if not."""
    return answer(scope, compute(scope, fn, *operands))


def answer(scope: symbols.Scope, table: size_tables.Table) -> Any:
    """Returns the one value in a table."""
    if cuts := table.cuts():
        raise _noted(scope, cuts)
    return table.values.flat[0]


def compute(
    scope: symbols.Scope, fn: Callable[..., object], *operands: object
) -> size_tables.Table:
    """As `size_tables.apply`. Where `fn` raises is a question, as for `1 / (n - 1)`."""

    def fails(*entries: object) -> bool:
        try:
            fn(*entries)
        except (ArithmeticError, ValueError):
            return True
        return False

    try:
        return size_tables.apply(fn, *operands)
    except errors.NotCompilableError:
        raise refuse(scope, *operands) from None
    except (ArithmeticError, ValueError):
        ask(scope, fails, *operands)
        raise


def refuse(scope: symbols.Scope, *operands: object) -> Exception:
    """Notes that the operands' exact values are needed, and returns the error."""
    names = symbols.names_in(operands).union(
        *(x.names for x in operands if isinstance(x, size_tables.Table))
    )
    return _noted(scope, {n: set(range(2, symbols.bound_of(n) + 1)) for n in names})


def _noted(scope: symbols.Scope, cuts: dict[str, set[int]]) -> Exception:
    for name, places in cuts.items():
        scope.tested.setdefault(name, set()).update(places)
    return core.InconclusiveDimensionOperation(symbols.TESTED)


def suspects(doubts: Sequence[Size], error: Exception) -> dict[str, set[int]]:
    """Returns the cuts that would settle those of JAX's doubts that caused `error`."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, core.InconclusiveDimensionOperation):
        cause = cause.__context__
    cuts: dict[str, set[int]] = {}
    # A `min` that JAX left open, as in `table[:size]`, fails only where shapes meet.
    for size in doubts[-1:] if cause else set(doubts):
        if size_tables.fits(symbols.names_in(size)):
            for name, places in size_tables.apply(operator.ge, size, 0).cuts().items():
                cuts.setdefault(name, set()).update(places)
    return cuts
