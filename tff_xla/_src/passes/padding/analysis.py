"""Finds the code that has symbolic sizes, and whether it can be padded."""

import dataclasses
import weakref

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat, errors, jaxprs
from tff_xla._src.base.types import Aval, Jaxpr, Size
from tff_xla._src.passes.padding import registry, symbols

INNER_CALL = "tff_xla_padded_call"


def inner_jaxprs(eqn: core.JaxprEqn) -> list[Jaxpr]:
    """Returns the code that an equation runs."""
    if eqn.primitive.name == compat.HIGH_LEVEL:
        return [compat.expansion_of(eqn)]
    return list(core.jaxprs_in_params(eqn.params))


def free_symbols(jaxpr: Jaxpr) -> frozenset[str]:
    """Returns the symbols that `jaxpr` uses and no inner call binds."""
    return _summarize(jaxpr).free


def require_supported(jaxpr: Jaxpr) -> None:
    """Raises if an equation has no rule and cannot be bound at exact sizes either."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "dim_as_value":
            _require_fit(eqn.params["dim"], *jaxprs.avals(eqn.outvars))
        if eqn.primitive.name in registry.RULES:
            for inner in inner_jaxprs(eqn):
                require_supported(inner)
            continue
        avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        arrays_only = all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
        if any(map(free_symbols, inner_jaxprs(eqn))) or (
            not arrays_only and summarize_equation(eqn).free
        ):
            raise errors.NotCompilableError(f"`{eqn.primitive}` needs exact sizes")


def _require_fit(size: Size, aval: Aval) -> None:
    limits = np.iinfo(aval.dtype)
    if symbols.names_in(size) and symbols.magnitude(size) > limits.max:
        low, high = symbols.extremes(size)
        if low < limits.min or high > limits.max:
            raise errors.NotCompilableError(
                f"a number made of sizes may not fit in {aval.dtype}"
            )


@dataclasses.dataclass(frozen=True)
class Summary:
    """What occurs in some code, at any depth."""

    free: frozenset[str]
    primitives: frozenset[str]


_summaries: weakref.WeakKeyDictionary[core.Jaxpr, Summary] = weakref.WeakKeyDictionary()


def _summarize(jaxpr: Jaxpr) -> Summary:
    jaxpr, _ = compat.opened(jaxpr)
    if jaxpr not in _summaries:
        parts = [summarize_equation(eqn) for eqn in jaxpr.eqns]
        inputs = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        _summaries[jaxpr] = Summary(
            symbols.names_in(inputs).union(*(part.free for part in parts)),
            frozenset[str]().union(*(part.primitives for part in parts)),
        )
    return _summaries[jaxpr]


def summarize_equation(eqn: core.JaxprEqn) -> Summary:
    parts = [_summarize(inner) for inner in inner_jaxprs(eqn)]
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    free = symbols.names_in([*avals, *eqn.params.values()])
    free = free.union(*(part.free for part in parts))
    if eqn.primitive.name == INNER_CALL:
        free = free.difference(eqn.params["names"])
    own = frozenset({eqn.primitive.name})
    return Summary(free, own.union(*(part.primitives for part in parts)))
