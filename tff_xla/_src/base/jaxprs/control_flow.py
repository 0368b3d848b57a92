"""Builds a `cond`, `while` or `scan` again, around jaxprs that are run another way.

`run(jaxpr, state, *args)` evaluates a branch or a body, and returns the new state and
the results. The state is a pytree that is carried through, or `None`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.extend import core

from tff_xla._src.base import compat
from tff_xla._src.base.jaxprs import interpreter
from tff_xla._src.base.types import ArrayLike, Arrays, Aval, Jaxpr, PyTree

T = TypeVar("T")
Run = Callable[..., tuple[PyTree, Arrays]]
Proceeds = Callable[[jax.Array, PyTree], jax.Array]

CONTROL_FLOW = frozenset({"cond", "scan", "while"})


def rebuild(
    eqn: core.JaxprEqn,
    args: Sequence[jax.Array],
    run: Run,
    state: PyTree = None,
    proceeds: Proceeds = lambda predicate, state: predicate,
) -> tuple[PyTree, Arrays]:
    """Returns the state after one of `CONTROL_FLOW`, and its results.

    A `while` goes on where `proceeds(predicate, state)` is true.
    """
    if eqn.primitive.name == "while":
        return _while(eqn, args, run, state, proceeds)
    if eqn.primitive.name == "scan":
        return _scan(eqn, args, run, state)
    branches = [functools.partial(run, jaxpr) for jaxpr in eqn.params["branches"]]
    return switch(eqn, args[0], branches, state, *args[1:])


def descend(
    eqn: core.JaxprEqn,
    args: Sequence[jax.Array],
    run: Callable[[Jaxpr, Sequence[jax.Array]], Arrays],
) -> Arrays:
    """Evaluates an equation, with `run` for the jaxprs of a call or of control flow."""
    if eqn.primitive.name in CONTROL_FLOW:
        return rebuild(eqn, args, stateless(run))[1]
    if (callee := interpreter.callee(eqn)) is None:
        return compat.bind(eqn, args)
    return run(callee, recomputed(*args) if compat.prevents_cse(eqn) else args)


def recomputed(*args: jax.Array) -> Arrays:
    """Hides the operands of a `jax.checkpoint`, or XLA would undo its second run."""
    arrays = {i: x for i, x in enumerate(args) if isinstance(jax.typeof(x), Aval)}
    hidden = lax.optimization_barrier(arrays)
    return [hidden.get(i, x) for i, x in enumerate(args)]


def stateless(run: Callable[[Jaxpr, Sequence[jax.Array]], Arrays]) -> Run:
    """Fits `run(jaxpr, args)` to `rebuild`."""
    return lambda jaxpr, state, *args: (state, run(jaxpr, args))


def switch(
    eqn: core.JaxprEqn,
    index: ArrayLike,
    branches: Sequence[Callable[..., T]],
    *args: PyTree,
) -> T:
    """Chooses as the `cond` did. A choice of platform must stay one."""
    if not (platforms := compat.platforms_of(eqn)):
        return lax.switch(index, branches, *args)
    pairs = zip(platforms, branches, strict=True)
    named = {name: branch for names, branch in pairs for name in names}
    return lax.platform_dependent(*args, **named)  # type: ignore[arg-type]


def scan_operands(eqn: core.JaxprEqn, args: Sequence[T]) -> list[list[T]]:
    """Splits the operands of a `scan` into constants, carry and scanned arrays."""
    return _split(args, *compat.scan_counts(eqn))


def while_operands(eqn: core.JaxprEqn, args: Sequence[T]) -> list[list[T]]:
    """Splits the operands of a `while` into its two sets of constants and its carry."""
    return _split(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])


def predicate_shape(eqn: core.JaxprEqn) -> tuple[int, ...]:
    """After `vmap`, a `while` has a predicate for each member."""
    return eqn.params["cond_jaxpr"].out_avals[0].shape


def select(mask: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """As `jnp.where`, with the mask on the leading axes."""
    return lax.select(lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)


def _split(args: Sequence[T], first: int, second: int) -> list[list[T]]:
    end = first + second
    return [list(args[:first]), list(args[first:end]), list(args[end:])]


def _scan(
    eqn: core.JaxprEqn, args: Sequence[jax.Array], run: Run, state: PyTree
) -> tuple[PyTree, Arrays]:
    consts, initial, scanned = scan_operands(eqn, args)

    def step(both: PyTree, xs: Arrays) -> tuple[PyTree, Arrays]:
        state, results = run(eqn.params["jaxpr"], both[0], *consts, *both[1], *xs)
        return (state, results[: len(initial)]), results[len(initial) :]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    (state, carry), ys = lax.scan(step, (state, initial), scanned, **options)
    return state, [*carry, *ys]


def _while(
    eqn: core.JaxprEqn,
    args: Sequence[jax.Array],
    run: Run,
    state: PyTree,
    proceeds: Proceeds,
) -> tuple[PyTree, Arrays]:
    test_consts, body_consts, initial = while_operands(eqn, args)
    mapped = predicate_shape(eqn) != ()

    def test(state: PyTree, carry: Arrays) -> tuple[jax.Array, PyTree, Arrays]:
        state, [again] = run(eqn.params["cond_jaxpr"], state, *test_consts, *carry)
        return proceeds(again, state), state, carry

    def body(state: PyTree, carry: Arrays) -> tuple[PyTree, Arrays]:
        return run(eqn.params["body_jaxpr"], state, *body_consts, *carry)

    if state is None and not mapped:
        return lax.while_loop(
            lambda s: test(*s)[0], lambda s: body(*s), (None, initial)
        )

    # The test changes the state, or the body needs its result, so the body runs it.
    def step(loop: PyTree) -> PyTree:
        again, state, carry = loop
        state, new = body(state, carry)
        if mapped:  # Members that have finished keep their carry.
            new = list(map(functools.partial(select, again), new, carry))
        return test(state, new)

    start = test(state, initial)
    return lax.while_loop(lambda s: s[0].any() if mapped else s[0], step, start)[1:]
