"""The interpreter: `jax.vmap` for straight code, and rules for the rest."""

import itertools
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat, jaxprs
from tff_xla._src.base.types import Arrays, Jaxpr
from tff_xla._src.passes.batching import (
    analysis,
    control_flow,
    convolutions,
    values,
    while_loops,
)
from tff_xla._src.passes.batching.values import Batched, Chunk, Value
from tff_xla._src.passes.pipeline import Pipeline

_CONTROL_FLOW = {
    "cond": control_flow.cond,
    "scan": control_flow.scan,
    "while": while_loops.while_loop,
}


def vmap(
    jaxpr: Jaxpr,
    consts: Sequence[jax.Array],
    args: Sequence[jax.Array],
    batched: Sequence[bool],
    *,
    active: jax.Array | None = None,
    pipeline: Pipeline | None = None,
) -> Arrays:
    """Returns each result of `jaxpr` with a row for each row of the `batched` args.

    The results of rows that are not `active` mean nothing. No loop runs for them. At
    least one row must be active.
    """
    given = [Batched(x) if flag else x for x, flag in zip(args, batched, strict=True)]
    size = next(len(x.rows) for x in given if isinstance(x, Batched))
    chunk = Chunk(size, active, pipeline or Pipeline())
    return list(map(chunk.rows, _run(jaxpr, chunk, given, consts)))


def _run(
    jaxpr: Jaxpr,
    chunk: Chunk,
    args: Sequence[Value],
    consts: Sequence[Value] | None = None,
) -> list[Value]:
    env = jaxprs.inputs(jaxpr, args, consts)
    batched = {var for var, x in env.items() if isinstance(x, Batched)}
    special = []
    for eqn in jaxpr.eqns:
        flags = analysis.batched_results(eqn, analysis.is_batched(eqn.invars, batched))
        batched.update(itertools.compress(eqn.outvars, flags))
        special.append(_needs_rule(eqn, flags))
    last_use, end = jaxprs.last_uses(jaxpr), 0
    for needs_rule, group in itertools.groupby(special):
        start, end = end, end + len(list(group))
        eqns = jaxpr.eqns[start:end]
        if not needs_rule:
            made = (var for eqn in eqns for var in eqn.outvars)
            wanted = [var for var in made if last_use.get(var, 0) >= end]
            env |= _straight(eqns, wanted, batched, chunk, env)
            continue
        for eqn in eqns:
            with jaxprs.context_of(eqn):
                results = _apply(eqn, chunk, jaxprs.read(eqn.invars, env))
                flags = analysis.is_batched(eqn.outvars, batched)
                results = chunk.matching(results, flags)
            env.update(zip(eqn.outvars, results, strict=True))
    return jaxprs.read(jaxpr.outvars, env)


def _needs_rule(eqn: core.JaxprEqn, batched_results: list[bool]) -> bool:
    if (callee := jaxprs.callee(eqn)) is None:
        return eqn.primitive.name in _CONTROL_FLOW or analysis.draws_otherwise(eqn)
    return len(set(batched_results)) > 1 or any(
        inner.primitive.name in (*_CONTROL_FLOW, "clamp", "conv_general_dilated")
        or analysis.draws_otherwise(inner)
        for inner in jaxprs.walk(callee)
    )


def _straight(
    eqns: Sequence[core.JaxprEqn],
    wanted: list[core.Var],
    batched: set[core.Var],
    chunk: Chunk,
    env: jaxprs.Env,
) -> Iterator[tuple[core.Var, Value]]:
    """One `vmap` for all of `eqns`, so that JAX can place the clients' axis."""
    read = dict.fromkeys(
        v for eqn in eqns for v in eqn.invars if isinstance(v, core.Var) and v in env
    )
    mapped = [var for var in read if var in batched]

    def rule(eqn: core.JaxprEqn, args: Arrays) -> Sequence[jax.Array]:
        convolves = eqn.primitive.name == "conv_general_dilated"
        if (
            convolves
            and all(analysis.is_batched(eqn.invars, batched))
            and convolutions.fits(eqn)
            and chunk.pipeline.use(convolutions.BATCHED_PRODUCTS)
        ):
            return convolutions.of_one_client(eqn, args)
        if convolves:
            # With one, which a gradient has, JAX cannot batch only a grouped kernel.
            return jaxprs.bind(eqn, args, out_sharding=None)
        if eqn.primitive.name == "clamp":  # JAX cannot batch only its upper limit.
            return [lax.min(lax.max(args[0], args[1]), args[2])]
        return jaxprs.bind(eqn, args)

    def one(*rows: jax.Array) -> Arrays:
        own = {var: env[var] for var in read} | dict(zip(mapped, rows, strict=True))
        jaxprs.evaluate(eqns, own, rule)
        return jaxprs.read(wanted, own)

    axes = [0 if var in batched else None for var in wanted]
    results = jax.vmap(one, out_axes=axes, axis_size=chunk.size)(
        *(chunk.rows(env[var]) for var in mapped)
    )
    for var, result in zip(wanted, results, strict=True):
        yield var, Batched(result) if var in batched else result


def _apply(eqn: core.JaxprEqn, chunk: Chunk, args: list[Value]) -> Sequence[Value]:
    if (callee := jaxprs.callee(eqn)) is not None:
        if compat.prevents_cse(eqn):
            # `jax.checkpoint` saves memory only if XLA cannot reuse the forward pass.
            args = lax.optimization_barrier(args)
        return _run(callee, chunk, args)
    if eqn.primitive.name in _CONTROL_FLOW:
        return _CONTROL_FLOW[eqn.primitive.name](eqn, chunk, args, _run)
    if not any(values.flags_of(args)):
        return jaxprs.bind(eqn, args)

    def one(rows: list[Batched | None]) -> Arrays:
        pairs = zip(rows, args, strict=True)
        return jaxprs.bind(eqn, [x if row is None else row.rows for row, x in pairs])

    rows = [x if isinstance(x, Batched) else None for x in args]
    return list(map(Batched, lax.map(one, rows)))
