"""Evaluates a trace with symbolic sizes and outlined sequences on a call's values.

The call's sizes may be integers or other symbols. What the trace does not hold for,
such as a size of 0, raises `DoesNotServeError`.
"""

import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Jaxpr, Size
from tff_xla._src.frontends.jax import outlines
from tff_xla._src.passes.padding import analysis, symbols
from tff_xla._src.passes.padding.python_sizes import reals
from tff_xla._src.values import sequences

Sizes = Mapping[str, Size]  # The value of each of the trace's symbols.


class DoesNotServeError(NotImplementedError):
    """The trace does not say what the function does with these values.

    Its base class keeps `padding` from taking it for the code's rejection of a size.
    """


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Handle:
    """Lets a sequence be an operand of JAX's control flow."""

    sequence: Any


def run(jaxpr: Jaxpr, consts: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Returns the results of `jaxpr` for flat values."""
    args = [_Handle(x) if isinstance(x, sequences.Sequence) else x for x in values]
    with jax.disable_jit(False):  # Not all primitives can be bound without it.
        results = _run({}, jaxpr, args, consts)
    return [x.sequence if isinstance(x, _Handle) else x for x in results]


def _run(
    sizes: Sizes, jaxpr: Jaxpr, args: Sequence[Any], consts: Sequence[Any] | None = None
) -> list[Any]:
    """Reads the symbols that are new from the shapes of `args`."""
    avals = jaxprs.avals(compat.opened(jaxpr)[0].invars)
    pairs = [
        pair
        for aval, arg in zip(avals, args, strict=True)
        if symbols.names_in(aval)
        for pair in zip(aval.shape, arg.shape, strict=True)
    ]
    found = {name: n for size, n in pairs for name in symbols.names_in(size)}
    # JAX takes a symbol to be at least 1, so the trace has decided `size > 0` already.
    if any(n < 1 for name, n in found.items() if name not in sizes):
        raise DoesNotServeError
    sizes = {**found, **sizes}
    if any(_evaluate(sizes, size) != actual for size, actual in pairs):
        raise DoesNotServeError
    return jaxprs.interpret(jaxpr, args, functools.partial(_step, sizes), consts)


def _step(sizes: Sizes, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    if eqn.primitive is outlines.method_p:
        return _method(sizes, args[0].sequence, args[1:], **eqn.params)
    has_handles = any(isinstance(x, _Handle) for x in args)
    if not has_handles and not analysis.summarize_equation(eqn).free:
        return jaxprs.bind(eqn, args)
    if name in jaxprs.CUSTOM_DERIVATIVES:
        return _with_derivative(sizes, eqn, args)
    resized = functools.partial(_evaluate, sizes)
    params = {key: symbols.substitute(x, resized) for key, x in eqn.params.items()}
    if name == "dim_as_value":
        [aval], size = jaxprs.avals(eqn.outvars), reals.to_array(params["dim"])
        number = np.int64(size) if isinstance(size, int) else size
        return [compat.convert(number, aval.dtype, aval.weak_type)]
    descends = name in jaxprs.CONTROL_FLOW or jaxprs.callee(eqn) is not None
    if not descends and any(map(analysis.free_symbols, analysis.inner_jaxprs(eqn))):
        raise DoesNotServeError
    eqn = eqn.replace(params=params)
    return jaxprs.descend(eqn, args, functools.partial(_run, sizes))


def _method(
    sizes: Sizes,
    sequence: Any,
    args: list[Any],
    *,
    method: str,
    results: Sequence[object],
    jaxpr: Jaxpr | None = None,
    count: int | None = None,
) -> Sequence[Any]:
    """Calls a method of a sequence whose elements are tuples of arrays."""
    if method == "length":
        return [sequence.length]
    if jaxpr is None:
        return [_Handle(getattr(sequence, method)(*args or [count]))]
    first = len(args) - len(results) * (method == "reduce")  # The constants lead.

    def fn(*parts: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(_run(sizes, jaxpr, [*args[:first], *itertools.chain(*parts)]))

    if method == "reduce":
        return sequence.reduce(tuple(args[first:]), fn)
    return [_Handle(sequence.map(fn))]


def _with_derivative(sizes: Sizes, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
    """Keeps a custom derivative, whose rule was written for the trace's sizes."""

    def value(*args: jax.Array) -> list[Any]:
        return _run(sizes, eqn.params["call_jaxpr"], args)

    def backward(args: Sequence[jax.Array], cotangents: list[Any]) -> tuple[Any, ...]:
        traced, consts = jaxprs.pullback(eqn)
        results = _run(sizes, traced.jaxpr, [*args, *cotangents], consts)
        found = jax.tree.unflatten(jax.tree.structure(traced.out_shape), results)
        return tuple(map(found.get, range(len(args))))

    fn = jax.custom_vjp(value)
    fn.defvjp(lambda *args: (value(*args), args), backward)
    return fn(*args)


def _evaluate(sizes: Sizes, size: Size) -> Size:
    if not symbols.names_in(size) <= sizes.keys():
        raise DoesNotServeError
    return symbols.evaluate(size, sizes.__getitem__, _ARITHMETIC)


_ARITHMETIC: Any = types.SimpleNamespace(
    floor_divide=operator.floordiv,
    mod=operator.mod,
    maximum=jax.core.max_dim,
    minimum=jax.core.min_dim,
)
