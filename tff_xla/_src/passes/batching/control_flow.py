"""`cond` and `scan` for a chunk, whose clients may go different ways."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src.base import jaxprs
from tff_xla._src.base.types import Jaxpr
from tff_xla._src.passes.batching import analysis, values
from tff_xla._src.passes.batching.values import Batched, Chunk, Run, Value

_WORTH_SKIPPING = 2**24  # Bytes. To skip a branch, an accelerator asks the host.


def cond(
    eqn: core.JaxprEqn, chunk: Chunk, args: list[Value], run: Run
) -> Sequence[Value]:
    """If the clients may disagree, each branch runs, for those that take it."""
    index, *operands = args
    flags = analysis.batched_results(eqn, values.flags_of(args))
    branches = eqn.params["branches"]

    def take(branch: Jaxpr, chunk: Chunk) -> list[Value]:
        return chunk.matching(run(branch, chunk, operands), flags)

    ways = [functools.partial(take, branch, chunk) for branch in branches]
    if not isinstance(index, Batched):
        return jaxprs.switch(eqn, index, ways)

    def merged(branch: Jaxpr, taken: jax.Array, others: list[Value]) -> list[Value]:
        own = take(branch, chunk.only(taken))
        return jax.tree.map(functools.partial(jaxprs.select, taken), own, others)

    results: list[Value] = [
        Batched(jnp.zeros((chunk.size, *aval.shape), aval.dtype))
        for aval in branches[0].out_avals
    ]
    for number, branch in enumerate(branches):
        taken = index.rows == np.int32(number)
        taken = taken if chunk.active is None else taken & chunk.active
        way = functools.partial(merged, branch, taken)
        if analysis.bytes_written(branch) * chunk.size < _WORTH_SKIPPING:
            results = way(results)
        else:
            results = lax.cond(taken.any(), way, lambda others: others, results)
    return results


def scan(
    eqn: core.JaxprEqn, chunk: Chunk, args: list[Value], run: Run
) -> Sequence[Value]:
    """The axis of steps goes before that of the clients while the loop runs."""
    consts, carry, scanned = jaxprs.scan_operands(eqn, args)
    flags = analysis.batched_results(eqn, values.flags_of(args))
    count = len(carry)

    def swapped(arrays: Sequence[Value]) -> list[Value]:
        return values.map_rows(lambda x: jnp.swapaxes(x, 0, 1), arrays)

    def step(carry: list[Value], xs: list[Value]) -> tuple[list[Value], list[Value]]:
        results = run(eqn.params["jaxpr"], chunk, [*consts, *carry, *xs])
        results = chunk.matching(results, flags)
        return results[:count], results[count:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry = chunk.matching(carry, flags[:count])
    carry, stacked = lax.scan(step, carry, swapped(scanned), **options)
    return [*carry, *swapped(stacked)]
