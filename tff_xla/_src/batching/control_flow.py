"""`cond`, `scan` and `while` for a chunk, whose clients may go different ways."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from tff_xla._src import jaxprs
from tff_xla._src.batching import analysis, values
from tff_xla._src.batching.values import Batched, Chunk, Run, Value
from tff_xla._src.types import Jaxpr

_WORTH_SKIPPING = 2**24  # Bytes. To skip a branch, an accelerator asks the host.
_SHRINK, _MOST_SIZES = 4, 3
_STEPS, _FEW_EQUATIONS = 4, 400  # Of a light loop: for each test, and in its body.
_BUSY = 2**26  # Bytes in a step. With fewer, the time goes on starting kernels.

# Which clients go on, and the carry. The first has more axes after a user's `vmap`.
State = tuple[jax.Array, list[Value]]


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


def while_loop(
    eqn: core.JaxprEqn, chunk: Chunk, args: list[Value], run: Run
) -> Sequence[Value]:
    """Runs until all the active clients have finished."""
    test_consts, body_consts, carry = jaxprs.while_operands(eqn, args)
    flags, uneven = analysis.of_while(eqn, values.flags_of(args))
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    tuned = chunk.accelerator and not chunk.in_loop
    loop = _Loop(test, body, run, test_consts, body_consts, tuned)
    if not uneven and jaxprs.predicate_shape(eqn) == ():
        return loop.together(chunk, chunk.matching(carry, flags), flags)
    inner = dataclasses.replace(chunk, in_loop=True)
    state = loop.goes_on(inner, carry), chunk.matching(carry, [True] * len(carry))
    _, carry = loop.apart(inner, state, _sizes(chunk.size, body) if tuned else [])
    # A result that is the same for all is right in any active client's row.
    row = 0 if chunk.active is None else lax.argmax(chunk.active, 0, np.int32)
    pairs = zip(carry, flags, strict=True)
    return [x if flag or uneven else chunk.rows(x)[row] for x, flag in pairs]


def _sizes(size: int, body: Jaxpr) -> list[int]:
    """Returns the smaller chunks that the longest clients go on in."""
    work, sizes = analysis.bytes_written(body), [size]
    while len(sizes) < _MOST_SIZES and sizes[-1] > 1 and sizes[-1] * work >= _BUSY:
        sizes.append(-(-sizes[-1] // _SHRINK))
    return sizes[1:]


def _is_light(body: Jaxpr, size: int) -> bool:
    names = [eqn.primitive.name for eqn in jaxprs.walk(body)]
    return (
        analysis.bytes_written(body) * size < _BUSY
        and len(names) < _FEW_EQUATIONS
        and not {"while", "scan"}.intersection(names)
    )


@dataclasses.dataclass(frozen=True)
class _Loop:
    test: Jaxpr
    body: Jaxpr
    run: Run
    test_consts: list[Value]
    body_consts: list[Value]
    tuned: bool  # Whether it is an outermost loop on an accelerator.

    def together(
        self, chunk: Chunk, carry: list[Value], flags: list[bool]
    ) -> list[Value]:
        """All the clients take the same steps."""

        def test(carry: list[Value]) -> jax.Array:
            again: Any = self.run(self.test, chunk, [*self.test_consts, *carry])[0]
            return again if chunk.active is None else chunk.active.any() & again

        def body(carry: list[Value]) -> list[Value]:
            results = self.run(self.body, chunk, [*self.body_consts, *carry])
            return chunk.matching(results, flags)

        return lax.while_loop(test, body, carry)

    def goes_on(self, chunk: Chunk, carry: list[Value]) -> jax.Array:
        again = chunk.rows(*self.run(self.test, chunk, [*self.test_consts, *carry]))
        if chunk.active is None:
            return again
        return jaxprs.select(chunk.active, again, jnp.zeros_like(again))

    def step(self, chunk: Chunk, state: State) -> State:
        again, old = state
        chunk = chunk.only(_by_client(again))
        new = self.run(self.body, chunk, [*self.body_consts, *old])
        carry: list[Value] = [
            Batched(jaxprs.select(again, chunk.rows(a), chunk.rows(b)))
            for a, b in zip(new, old, strict=True)
        ]
        return self.goes_on(chunk, carry), carry

    def steps(self, chunk: Chunk, state: State) -> State:
        """A GPU waits for the host at each test, so light steps go several to one."""
        if not (self.tuned and _is_light(self.body, chunk.size)):
            return self.step(chunk, state)
        return lax.scan(
            lambda s, _: (self.step(chunk, s), None), state, length=_STEPS, unroll=True
        )[0]

    def apart(self, chunk: Chunk, state: State, sizes: list[int]) -> State:
        """Runs until the clients that go on fit the next size, and moves them to it."""
        left = np.int32(sizes[0] if sizes else 0)
        state = lax.while_loop(
            lambda state: _by_client(state[0]).sum(dtype=np.int32) > left,
            lambda state: self.steps(chunk, state),
            state,
        )
        if not sizes:
            return state
        order = lax.iota(np.int32, chunk.size)
        rows = lax.sort_key_val(~_by_client(state[0]), order)[1][:left]

        def taken(x: jax.Array) -> jax.Array:
            return x.at[rows].get(mode="promise_in_bounds", unique_indices=True)

        def put(x: jax.Array, own: jax.Array) -> jax.Array:
            return x.at[rows].set(own, mode="promise_in_bounds", unique_indices=True)

        rest = dataclasses.replace(
            self,
            test_consts=values.map_rows(taken, self.test_consts),
            body_consts=values.map_rows(taken, self.body_consts),
        )
        part = jax.tree.map(taken, state)
        part = rest.apart(chunk.only(_by_client(part[0])), part, sizes[1:])
        return jax.tree.map(put, state, part)


def _by_client(again: jax.Array) -> jax.Array:
    return again.any(tuple(range(1, again.ndim)))
