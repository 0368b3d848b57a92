"""Calls, branches and loops: their jaxprs are padded in turn."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from tff_xla._src import jaxprs
from tff_xla._src.padding import analysis, arrays, interpreter, symbols
from tff_xla._src.padding.registry import Op, rule


def _run(op: Op, jaxpr: jaxprs.Jaxpr, *args: Any) -> list[Any]:
    return interpreter.run(jaxpr, op.sizes, args)


@rule("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr", "jit")
def _call(op: Op) -> list[Any]:
    # Derivatives were taken before padding, so custom ones have done their work.
    return _run(op, jaxprs.callee(op.eqn), *op.args)


@rule(analysis.HIGH_LEVEL)
def _high_level(op: Op) -> list[Any]:
    [expansion] = analysis.inner_jaxprs(op.eqn)
    return _run(op, expansion, *op.args)


@rule("remat2")
def _remat(op: Op) -> list[Any]:
    args = op.args
    if op.params["differentiated"] and op.params["prevent_cse"] is True:
        args = lax.optimization_barrier(args)  # Or XLA would undo the recomputation.
    return _run(op, op.params["jaxpr"], *args)


@rule("custom_linear_solve")
def _linear_solve(op: Op) -> list[Any]:
    counts = op.params["const_lengths"]
    start = counts.matvec + counts.vecmat
    consts = op.args[start : start + counts.solve]
    return _run(op, op.params["jaxprs"].solve, *consts, *op.args[sum(counts) :])


@rule("cond")
def _cond(op: Op) -> list[Any]:
    index, *args = op.args
    branches = [functools.partial(_run, op, jaxpr) for jaxpr in op.params["branches"]]
    if (platforms := op.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, *args)
    by_platform: dict[str, Any] = {
        name: branch
        for names, branch in zip(platforms, branches, strict=True)
        for name in names or ["default"]
    }
    return lax.platform_dependent(*args, **by_platform)


@rule("while")
def _while(op: Op) -> list[Any]:
    test_consts, body_consts, initial = jaxprs.while_operands(op.eqn, op.args)
    # After `vmap` there is a predicate for each member, and padding has one too.
    shape = op.params["cond_jaxpr"].out_avals[0].shape

    def test(carry: Sequence[Any]) -> Any:
        [again] = _run(op, op.params["cond_jaxpr"], *test_consts, *carry)
        again = op.sizes.mask(again, shape, False)
        return again if op.sizes.live is None else again & op.sizes.live

    def body(carry: Sequence[Any]) -> list[Any]:
        return _run(op, op.params["body_jaxpr"], *body_consts, *carry)

    if not shape:
        return lax.while_loop(test, body, initial)

    def step(loop: Any) -> Any:
        again, carry = loop
        carry = jaxprs.advanced(again, body(carry), carry)
        return test(carry), carry

    return lax.while_loop(lambda s: jnp.any(s[0]), step, (test(initial), initial))[1]


@rule("scan")
def _scan(op: Op) -> list[Any]:
    consts, initial, scanned = jaxprs.scan_operands(op.eqn, op.args)
    length, count = op.params["length"], len(initial)
    bound = op.sizes.bound(length)
    options = {name: op.params[name] for name in ("reverse", "unroll")}
    options["unroll"] = symbols.substitute(options["unroll"], op.sizes.bound)

    def step(carry: Any, xs: Any, live: Any = op.sizes.live) -> Any:
        sizes = dataclasses.replace(op.sizes, live=live)
        out = interpreter.run(op.params["jaxpr"], sizes, [*consts, *carry, *xs])
        return out[:count], out[count:]

    if not symbols.is_symbolic(length):
        carry, ys = lax.scan(step, initial, scanned, length, **options)
        return [*carry, *ys]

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
