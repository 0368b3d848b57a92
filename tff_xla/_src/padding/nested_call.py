"""A call inside another stays a primitive until the outer one is evaluated.

The derivative of masked code is NaN. So the primitive holds the symbolic jaxpr, and
JAX's transformations apply to that, before any padding. Its operands are the values
of its symbols, then the jaxpr's arguments, padded.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from tff_xla._src import compat, jaxprs
from tff_xla._src.padding import analysis, buckets, interpreter, registry, symbols
from tff_xla._src.padding.sizes import Sizes
from tff_xla._src.types import Jaxpr


def bind(
    traced: jaxprs.Traced,
    consts: Sequence[Any],
    args: Sequence[Any],
    sizes: Sizes,
    scope: symbols.Scope,
) -> list[Any]:
    """Like `interpreter.run`, but deferred."""
    jaxpr, count = traced.jaxpr, len(consts)
    operands = [*consts, *args]
    if consts:
        # A parameter must not hold tracers, so constants become arguments.
        jaxpr = jaxprs.trace(
            lambda *xs: jaxprs.interpret(traced.jaxpr, xs[count:], consts=xs[:count]),
            *_avals([*jaxpr.constvars, *jaxpr.invars]),
        )[0].jaxpr
    results = inner_call_p.bind(
        *sizes.values.values(),
        *operands,
        jaxpr=jaxpr,
        names=tuple(sizes.values),
        scope=scope,
    )
    # A loop that is differentiated can then see that a residual does not change.
    forwarded = dict(zip(map(id, jaxpr.invars), operands, strict=True))
    return [
        forwarded.get(id(v), x) for v, x in zip(jaxpr.outvars, results, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class _Call:
    """The operands and the parameters of the primitive."""

    operands: Sequence[Any]
    jaxpr: Jaxpr
    names: tuple[str, ...]
    scope: symbols.Scope

    @property
    def sizes(self) -> Sizes:
        return Sizes(dict(zip(self.names, self.operands, strict=False)))

    @property
    def args(self) -> Sequence[Any]:
        return self.operands[len(self.names) :]

    @property
    def avals(self) -> list[Any]:
        return _avals(self.jaxpr.invars)

    def restricted(
        self, args: Sequence[Any], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Callable[..., Any]:
        """Returns the jaxpr as a function from some inputs to some outputs, and all."""

        def fn(*values: Any) -> Any:
            merged = _place(args, inputs, values)
            results = jaxprs.interpret(self.jaxpr, merged)
            return _pick(results, outputs), results

        return fn

    def derive(
        self, fn: Callable[..., Any], avals: Sequence[Any], args: Sequence[Any]
    ) -> list[Any]:
        """Calls another function under the same symbols."""
        with self._noting_failure(), self.scope.tracing(self.names):
            traced, consts = jaxprs.trace(fn, *avals)
            analysis.require_supported(traced.jaxpr)
        return bind(traced, consts, args, self.sizes, self.scope)

    @contextlib.contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            # Some derivatives need exact sizes. `expand` can start again with those.
            self.scope.late_failure = True
            raise


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]


def _pick(items: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return [items[i] for i in indices]


def _place(
    items: Sequence[Any], indices: Sequence[int], new: Sequence[Any]
) -> list[Any]:
    replaced = dict(zip(indices, new, strict=True))
    return [replaced.get(i, item) for i, item in enumerate(items)]


def _evaluate(*operands: Any, **params: Any) -> list[Any]:
    call = _Call(operands, **params)
    return interpreter.run(call.jaxpr, call.sizes, call.args)


@registry.rule(analysis.INNER_CALL)
def _expand(op: registry.Op) -> list[Any]:
    call = _Call(op.args, **op.params)
    sizes = Sizes({**op.sizes.values, **call.sizes.values}, op.sizes.live)
    return buckets.run(call.jaxpr, sizes, call.args)


def _abstract_eval(*operands: Any, **params: Any) -> tuple[list[Any], Any]:
    call = _Call(operands, **params)
    avals = _avals(call.jaxpr.outvars)
    padded = [aval.update(shape=call.sizes.bounds(aval.shape)) for aval in avals]
    return padded, call.jaxpr.effects


def _jvp(primals: Any, tangents: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    """Makes one call for the results and the residuals, and one that is linear."""
    call = _Call(primals, **params)
    tangents = tangents[len(call.names) :]
    out_avals = _avals(call.jaxpr.outvars)
    inputs = [i for i, t in enumerate(tangents) if not isinstance(t, compat.Zero)]
    outputs = [
        i for i, a in enumerate(out_avals) if jnp.issubdtype(a.dtype, jnp.inexact)
    ]
    tangent_avals = [aval.to_tangent_aval() for aval in _pick(call.avals, inputs)]
    derivatives = []

    def forward(*args: Any) -> list[Any]:
        fn = call.restricted(args, inputs, outputs)
        _, derivative, results = jax.linearize(fn, *_pick(args, inputs), has_aux=True)
        traced, residuals = jaxprs.trace(derivative, *tangent_avals)
        derivatives.append(traced)
        return [*results, *residuals]

    both = call.derive(forward, call.avals, call.args)
    results, residuals = both[: len(out_avals)], both[len(out_avals) :]
    linear = derivatives[0].jaxpr
    moving = _dependent_outputs(linear)

    def push(*args: Any) -> list[Any]:
        consts, rest = args[: len(residuals)], args[len(residuals) :]
        return _pick(jaxprs.interpret(linear, rest, consts=consts), moving)

    avals = _avals([*linear.constvars, *linear.invars])
    pushed = call.derive(push, avals, [*residuals, *_pick(tangents, inputs)])
    zeros = [compat.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, _place(zeros, _pick(outputs, moving), pushed)


def _dependent_outputs(jaxpr: Jaxpr) -> list[int]:
    reached = set(map(id, jaxpr.invars))
    for eqn in jaxpr.eqns:
        if not reached.isdisjoint(map(id, eqn.invars)):
            reached.update(map(id, eqn.outvars))
    return [i for i, var in enumerate(jaxpr.outvars) if id(var) in reached]


def _transpose(cotangents: Any, *operands: Any, **params: Any) -> list[Any]:
    call = _Call(operands, **params)
    inputs = [i for i, x in enumerate(call.args) if compat.is_undefined_primal(x)]
    known = [i for i in range(len(call.args)) if i not in inputs]
    outputs = [i for i, ct in enumerate(cotangents) if not isinstance(ct, compat.Zero)]
    linear_avals = _pick(call.avals, inputs)

    def pull(*args: Any) -> Any:
        fn = call.restricted(
            _place(call.avals, known, args[: len(known)]), inputs, outputs
        )
        transposed = jax.linear_transpose(lambda *xs: fn(*xs)[0], *linear_avals)
        return transposed(list(args[len(known) :]))

    avals = _pick(call.avals, known) + _pick(_avals(call.jaxpr.outvars), outputs)
    pulled = call.derive(
        pull, avals, _pick(call.args, known) + _pick(cotangents, outputs)
    )
    # Padding may be a copy of real rows, to which its cotangent would be added.
    pulled = [
        call.sizes.mask(x, aval.shape, 0)
        for x, aval in zip(pulled, linear_avals, strict=True)
    ]
    return [None] * len(call.names) + _place([None] * len(call.args), inputs, pulled)


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    count = len(params["jaxpr"].outvars)
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    if not mapped and not params["jaxpr"].effects:
        return inner_call_p.bind(*operands, **params), [None] * count
    stacked = [jnp.moveaxis(operands[i], dims[i], 0) for i in mapped]
    call = _Call(_place(operands, mapped, stacked), **params)
    if any(dim is not None for dim in dims[: len(call.names)]):
        # Each member has its own sizes, so they cannot share a symbol.
        def member(xs: Any) -> Any:
            return inner_call_p.bind(*_place(operands, mapped, xs), **params)

        return lax.map(member, stacked), [0] * count
    in_axes = tuple(None if dim is None else 0 for dim in dims[len(call.names) :])
    avals = [
        aval if dim is None else core.unmapped_aval(axis.size, 0, aval)
        for aval, dim in zip(call.avals, in_axes, strict=True)
    ]
    fn = jax.vmap(
        lambda *args: jaxprs.interpret(call.jaxpr, args),
        in_axes,
        axis_name=axis.name,
        axis_size=axis.size,
    )
    return call.derive(fn, avals, call.args), [0] * count


inner_call_p = compat.define_primitive(
    analysis.INNER_CALL,
    _abstract_eval,
    multiple_results=True,
    effectful=True,
    # JAX's caches can carry a trace that holds the primitive out of its `expand`.
    impl=_evaluate,
    lowering=compat.lower_fun(_evaluate),
    jvp=_jvp,
    transpose=_transpose,
    batch_with_axis=_batch,
)
