"""A loop of dynamic length that can also be differentiated in reverse."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import custom_derivatives, lax
from jax.tree_util import KeyPath, keystr

from tff_xla._src.base import errors, jaxprs
from tff_xla._src.base.types import ArrayLike, PyTree, Size
from tff_xla._src.values import structures

Step = Callable[[PyTree, jax.Array], PyTree]


def fold(
    step: Step, initial: PyTree, length: ArrayLike, capacity: Size | None
) -> PyTree:
    """Returns the state after `state = step(state, i)` for `i` below `length`.

    `capacity` is a static bound on `length`, or `None`. Only derivatives need it.
    """
    initial, traced, consts = settle(step, initial, np.int32(0))

    def loop(consts: PyTree, state: PyTree, length: ArrayLike) -> PyTree:
        start = np.int32(0)
        return lax.fori_loop(start, length, lambda i, s: traced(consts, s, i), state)

    def dynamic(consts: PyTree, state: PyTree, length: jax.Array) -> PyTree:
        if all(eqn.primitive.name != "while" for eqn in jaxprs.walk(traced.jaxpr)):
            return loop(consts, state, length)
        # XLA moves a `while` that is the same in each step in front of the loop. If
        # there are no steps, it may then never end.
        steps = functools.partial(loop, consts, length=length)
        return lax.cond(length > 0, steps, lambda s: s, state)

    def bounded(consts: PyTree, state: PyTree, length: ArrayLike) -> PyTree:
        @jax.checkpoint  # Otherwise `cond` saves the whole of the data at each step.
        def body(state: PyTree, i: jax.Array) -> PyTree:
            run = lambda s: traced(consts, s, i)  # noqa: E731
            return lax.cond(i < length, run, lambda s: s, state), None

        return lax.scan(body, state, jnp.arange(capacity, dtype=np.int32))[0]

    run = jax.custom_jvp(dynamic)
    run.defjvp(_jvp_of(dynamic if capacity is None else bounded), symbolic_zeros=True)
    return run(consts, initial, jnp.asarray(length, np.int32))


def _jvp_of(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Differentiates in the perturbed arguments alone: the data have no tangents."""

    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        flat, tree = jax.tree.flatten(primals)
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, custom_derivatives.SymbolicZero)
        }

        def of_moving(values: dict[int, jax.Array]) -> PyTree:
            merged = [values.get(i, x) for i, x in enumerate(flat)]
            return fn(*jax.tree.unflatten(tree, merged))

        return jax.jvp(of_moving, ({i: flat[i] for i in moving},), (moving,))

    return rule


def settle(
    step: Step, initial: PyTree, operand: PyTree
) -> tuple[PyTree, jaxprs.Traced, list[PyTree]]:
    """Traces `step`, and gives Python numbers in `initial` the types that it does."""
    state = jax.tree.map(jnp.asarray, initial)
    while True:
        traced, consts = jaxprs.trace(step, state, operand)
        before, tree = jax.tree.flatten_with_path(state)
        after, tree_after = jax.tree.flatten(traced.out_shape)
        if not operator.eq(tree, tree_after):
            raise errors.NotCompilableError(
                "the state of a loop over a sequence changes its shape or structure, "
                f"from {tree} to {tree_after}"
            )
        settled = [_promote(*x, new) for x, new in zip(before, after, strict=True)]
        if all(new is old for new, (_, old) in zip(settled, before, strict=True)):
            return state, traced, consts
        state = jax.tree.unflatten(tree, settled)


def _promote(path: KeyPath, old: jax.Array, new: jax.ShapeDtypeStruct) -> jax.Array:
    weak = jax.typeof(old).weak_type
    if old.shape == new.shape:
        if old.dtype == new.dtype and (new.weak_type or not weak):
            return old
        if weak and jnp.result_type(old, new.dtype) == new.dtype:
            return lax.convert_element_type(old, new.dtype)
    raise errors.NotCompilableError(
        f"the state{keystr(path)} of a loop over a sequence changes "
        f"from {structures.describe(old)} to {structures.describe(new)}"
    )
