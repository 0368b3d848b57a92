"""A padded call inside another, as a primitive that JAX can differentiate and map.

Take `jax.grad(lambda w: padding.call(loss, w, batch))`. If `call` padded `loss` at
once, JAX would differentiate code like `where(is_real, log(x), 0)`. In a row of padding
`x` may be 0. The gradient there is `0 * inf`, a NaN that the next sum spreads to `w`.

So the derivative must come first, and the padding second. `call` therefore only records
one operation, `inner_call_p`, which holds the jaxpr of `loss` with symbols for its
sizes. The outermost `expand` pads that jaxpr once JAX has finished (`_expand`). The
operands are the values of the symbols, and then the jaxpr's arguments, padded.

JAX transforms an operation by a rule for each transformation. Each rule here applies
the public transformation to the unpadded jaxpr, and records the result as a new such
operation (`_Call.derive`). `jax.grad` uses two rules, in this order:

1. `_jvp` uses `jax.linearize`, and records two operations. The first is the forward
   pass, which also returns the *residuals*: the intermediate values that the derivative
   needs. The second takes the residuals and the *tangents*, the changes of the inputs,
   and returns the changes of the outputs. It is linear in the tangents.
2. `_transpose` turns that second operation around, with `jax.linear_transpose`. It then
   takes the *cotangents*, the gradients of the outputs, and returns those of the
   inputs. That is the backward pass.

`jax.vmap` uses `_batch`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Arrays, Aval, Jaxpr, PyTree
from tff_xla._src.passes.padding import (
    analysis,
    buckets,
    interpreter,
    registry,
    symbols,
)
from tff_xla._src.passes.padding.sizes import Sizes

T = TypeVar("T")


def bind(
    traced: jaxprs.Traced,
    consts: Sequence[jax.Array],
    args: Sequence[jax.Array],
    sizes: Sizes,
    scope: symbols.Scope,
) -> Arrays:
    """Like `interpreter.run`, but deferred."""
    # A parameter must not hold tracers, so constants become arguments.
    jaxpr = compat.without_consts(traced.jaxpr) if consts else traced.jaxpr
    operands = [*consts, *args]
    params = {"jaxpr": jaxpr, "names": tuple(sizes.values), "scope": scope}
    results = inner_call_p.bind(*sizes.values.values(), *operands, **params)
    # An argument that is only passed through is returned itself. Otherwise the gradient
    # of a loop around this call would store a copy of the weights for each step.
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
    def avals(self) -> list[Aval]:
        return jaxprs.avals(self.jaxpr.invars)

    def restricted(
        self, args: Sequence[object], inputs: Sequence[int], outputs: Sequence[int]
    ) -> Callable[..., PyTree]:
        """Returns the jaxpr as a function of its `inputs`, with the other `args` fixed.

        The function returns the chosen `outputs`, and beside them all of the results.
        """

        def fn(*values: jax.Array) -> PyTree:
            merged = _place(args, inputs, values)
            results = jaxprs.interpret(self.jaxpr, merged)
            return _pick(results, outputs), results

        return fn

    def derive(
        self, fn: Callable[..., PyTree], avals: Sequence[object], args: Sequence[Any]
    ) -> Arrays:
        """Records a call of `fn`, traced on `avals`, which have this call's symbols."""
        try:
            with self.scope.tracing(self.names):
                traced, consts = jaxprs.trace(fn, *avals)
                analysis.require_supported(traced.jaxpr)
        except Exception:
            # Some derivatives need exact sizes. `expand` can start again with those.
            self.scope.late_failure = True
            raise
        return bind(traced, consts, args, self.sizes, self.scope)


def _pick(items: Sequence[T], indices: Sequence[int]) -> list[T]:
    return [items[i] for i in indices]


def _place(
    items: Sequence[object], indices: Sequence[int], new: Sequence[object]
) -> list[Any]:
    replaced = dict(zip(indices, new, strict=True))
    return [replaced.get(i, item) for i, item in enumerate(items)]


def _evaluate(*operands: jax.Array, **params: Any) -> Arrays:
    call = _Call(operands, **params)
    return interpreter.run(call.jaxpr, call.sizes, call.args)


@registry.rule(analysis.INNER_CALL)
def _expand(op: registry.Op) -> Arrays:
    call = _Call(op.args, **op.params)
    sizes = Sizes({**op.sizes.values, **call.sizes.values}, op.sizes.live)
    return buckets.run(call.jaxpr, sizes, call.args)


def _abstract_eval(*operands: Aval, **params: Any) -> tuple[list[Aval], object]:
    call = _Call(operands, **params)
    avals = jaxprs.avals(call.jaxpr.outvars)
    padded = [aval.update(shape=call.sizes.bounds(aval.shape)) for aval in avals]
    return padded, call.jaxpr.effects


def _jvp(primals: Arrays, tangents: Any, **params: Any) -> tuple[Arrays, list[Any]]:
    """Returns the results and their tangents. `Zero` marks what does not change."""
    call = _Call(primals, **params)
    tangents = tangents[len(call.names) :]
    out_avals = jaxprs.avals(call.jaxpr.outvars)
    inputs = [i for i, t in enumerate(tangents) if not isinstance(t, compat.Zero)]
    inexact = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in out_avals]
    outputs = [i for i, flag in enumerate(inexact) if flag]
    tangent_avals = [aval.to_tangent_aval() for aval in _pick(call.avals, inputs)]
    derivatives = []

    def forward(*args: jax.Array) -> Arrays:
        fn = call.restricted(args, inputs, outputs)
        _, derivative, results = jax.linearize(fn, *_pick(args, inputs), has_aux=True)
        traced, residuals = jaxprs.trace(derivative, *tangent_avals)
        derivatives.append(traced)
        return [*results, *residuals]

    both = call.derive(forward, call.avals, call.args)
    results, residuals = both[: len(out_avals)], both[len(out_avals) :]
    linear = derivatives[0].jaxpr
    # JAX cannot transpose an output that is constant, so such a one is left a `Zero`.
    moving = jaxprs.dependent_outputs(linear)

    def push(*args: jax.Array) -> Arrays:
        consts, rest = args[: len(residuals)], args[len(residuals) :]
        return _pick(jaxprs.interpret(linear, rest, consts=consts), moving)

    avals = jaxprs.avals([*linear.constvars, *linear.invars])
    pushed = call.derive(push, avals, [*residuals, *_pick(tangents, inputs)])
    zeros = [compat.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    return results, _place(zeros, _pick(outputs, moving), pushed)


def _transpose(
    cotangents: Any, *operands: Any, **params: Any
) -> list[jax.Array | None]:
    """Returns a cotangent for each tangent among the operands, and `None` elsewhere.

    JAX marks the tangents as "undefined primals"; the other operands are residuals.
    """
    call = _Call(operands, **params)
    inputs = [i for i, x in enumerate(call.args) if compat.is_undefined_primal(x)]
    known = [i for i in range(len(call.args)) if i not in inputs]
    outputs = [i for i, ct in enumerate(cotangents) if not isinstance(ct, compat.Zero)]
    linear_avals = _pick(call.avals, inputs)

    def pull(*args: jax.Array) -> PyTree:
        given = _place(call.avals, known, args[: len(known)])
        fn = call.restricted(given, inputs, outputs)
        transposed = jax.linear_transpose(lambda *xs: fn(*xs)[0], *linear_avals)
        return transposed(list(args[len(known) :]))

    avals = _pick(call.avals, known) + _pick(jaxprs.avals(call.jaxpr.outvars), outputs)
    args = _pick(call.args, known) + _pick(cotangents, outputs)
    pairs = zip(call.derive(pull, avals, args), linear_avals, strict=True)
    # The padding of an argument may repeat its real rows. JAX would add the cotangent
    # of that padding to theirs, so it must be zero.
    pulled = [call.sizes.mask(x, aval.shape, 0) for x, aval in pairs]
    return [None] * len(call.names) + _place([None] * len(call.args), inputs, pulled)


def _batch(axis: Any, operands: Arrays, dims: Any, **params: Any) -> tuple[Any, Any]:
    count = len(params["jaxpr"].outvars)
    mapped = [i for i, dim in enumerate(dims) if dim is not None]
    if not mapped and not params["jaxpr"].effects:
        return inner_call_p.bind(*operands, **params), [None] * count
    stacked = [jnp.moveaxis(operands[i], dims[i], 0) for i in mapped]
    call = _Call(_place(operands, mapped, stacked), **params)
    if any(dim is not None for dim in dims[: len(call.names)]):
        # Each member has its own sizes, so they cannot share a symbol.
        def member(xs: Arrays) -> PyTree:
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
