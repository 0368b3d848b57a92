"""Calls, branches and loops: their jaxprs are padded in turn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from tff_xla._src import compat, jaxprs
from tff_xla._src.padding import analysis, arrays, interpreter, symbols
from tff_xla._src.padding.registry import Op, rule
from tff_xla._src.types import Jaxpr


def _run(op: Op, jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return interpreter.run(jaxpr, op.sizes, args)


@rule("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit")
def _call(op: Op) -> list[Any]:
    # Derivatives were taken before padding, so custom ones have done their work.
    [callee] = analysis.inner_jaxprs(op.eqn)
    return _run(op, callee, *op.args)


@rule(compat.HIGH_LEVEL)
def _high_level(op: Op) -> list[Any]:
    return _run(op, compat.expansion_of(op.eqn), *op.args)


@rule("remat2")
def _remat(op: Op) -> list[Any]:
    args = op.args
    if compat.prevents_cse(op.eqn):
        args = lax.optimization_barrier(args)  # Or XLA would undo the recomputation.
    return _run(op, op.params["jaxpr"], *args)


@rule("custom_linear_solve")
def _linear_solve(op: Op) -> list[Any]:
    solver, args = compat.solver_of(op.eqn, op.args)
    return _run(op, solver, *args)


@rule("cond", "while")
def _rebuilt(op: Op) -> list[Any]:
    def proceeds(again: jax.Array, _: None) -> jax.Array:
        # After `vmap` there is a predicate for each member, and padding has one too.
        again = op.sizes.mask(again, jaxprs.predicate_shape(op.eqn), False)
        return again if op.sizes.live is None else again & op.sizes.live

    run = jaxprs.stateless(lambda jaxpr, args: _run(op, jaxpr, *args))
    return jaxprs.rebuild(op.eqn, op.args, run, proceeds=proceeds)[1]


@rule("scan")
def _scan(op: Op) -> Sequence[Any] | None:
    if not symbols.is_symbolic(op.params["length"]):
        return _rebuilt(op)
    consts, initial, scanned = jaxprs.scan_operands(op.eqn, op.args)
    length, count = op.params["length"], len(initial)
    bound = op.sizes.bound(length)
    options = {name: op.params[name] for name in ("reverse", "unroll")}
    options["unroll"] = symbols.substitute(options["unroll"], op.sizes.bound)

    def step(carry: Any, xs: Any, live: Any) -> Any:
        sizes = dataclasses.replace(op.sizes, live=live)
        out = interpreter.run(op.params["jaxpr"], sizes, [*consts, *carry, *xs])
        return out[:count], out[count:]

    def skip(carry: Any, _: Any) -> Any:
        avals = op.out_avals[count:]
        return carry, [arrays.zeros(op.sizes.bounds(a.shape[1:]), a) for a in avals]

    def guarded(carry: Any, inputs: Any) -> Any:
        live, xs = inputs
        return lax.cond(live, functools.partial(step, live=live), skip, carry, xs)

    # Under `vmap`, a loop of dynamic length would copy all of `ys` in every step.
    real = op.sizes.contents((length,))
    real = real if op.sizes.live is None else real & op.sizes.live
    carry, ys = lax.scan(guarded, initial, (real, scanned), bound, **options)
    return [*carry, *ys]
