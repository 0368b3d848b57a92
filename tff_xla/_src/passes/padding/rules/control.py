"""Calls, branches and loops: their jaxprs are padded in turn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import ArrayLike, Arrays, PyTree
from tff_xla._src.passes.padding import arrays, interpreter, symbols
from tff_xla._src.passes.padding.registry import Op, rule


@rule("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit")
@rule("remat2", compat.HIGH_LEVEL)
def _call(op: Op) -> Arrays:
    # Derivatives were taken before padding, so custom ones have done their work.
    callee, args = jaxprs.callee(op.eqn) or compat.expansion_of(op.eqn), op.args
    if compat.prevents_cse(op.eqn):
        args = jaxprs.recomputed(*args)
    return interpreter.run(callee, op.sizes, args)


@rule("custom_linear_solve")
def _linear_solve(op: Op) -> Arrays:
    solver, args = compat.solver_of(op.eqn, op.args)
    return interpreter.run(solver, op.sizes, args)


@rule("cond", "while")
def _rebuilt(op: Op) -> Arrays:
    def proceeds(again: jax.Array, _: None) -> jax.Array:
        # After `vmap` there is a predicate for each member, and padding has one too.
        again = op.sizes.mask(again, jaxprs.predicate_shape(op.eqn), False)
        return again if op.sizes.live is None else again & op.sizes.live

    run = jaxprs.stateless(lambda jaxpr, args: interpreter.run(jaxpr, op.sizes, args))
    return jaxprs.rebuild(op.eqn, op.args, run, proceeds=proceeds)[1]


@rule("scan")
def _scan(op: Op) -> Sequence[ArrayLike] | None:
    if not symbols.is_symbolic(op.params["length"]):
        return _rebuilt(op)
    consts, initial, scanned = jaxprs.scan_operands(op.eqn, op.args)
    length, count = op.params["length"], len(initial)
    bound = op.sizes.bound(length)
    options = {name: op.params[name] for name in ("reverse", "unroll")}
    options["unroll"] = symbols.substitute(options["unroll"], op.sizes.bound)

    def step(carry: Arrays, xs: Arrays, live: jax.Array) -> tuple[Arrays, Arrays]:
        sizes = dataclasses.replace(op.sizes, live=live)
        out = interpreter.run(op.params["jaxpr"], sizes, [*consts, *carry, *xs])
        return out[:count], out[count:]

    def skip(carry: Arrays, _: object) -> tuple[Arrays, Arrays]:
        avals = op.out_avals[count:]
        return carry, [arrays.zeros(op.sizes.bounds(a.shape[1:]), a) for a in avals]

    def guarded(carry: Arrays, inputs: PyTree) -> tuple[Arrays, Arrays]:
        live, xs = inputs
        return lax.cond(live, functools.partial(step, live=live), skip, carry, xs)

    # Under `vmap`, a loop of dynamic length would copy all of `ys` in every step.
    real: Any = op.sizes.contents((length,))
    real = real if op.sizes.live is None else real & op.sizes.live
    carry, ys = lax.scan(guarded, initial, (real, scanned), bound, **options)
    return [*carry, *ys]
