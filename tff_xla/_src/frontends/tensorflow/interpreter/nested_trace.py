"""Traces branches, loops and padded calls, whose operands are the evaluator's values.

JAX's control flow carries only arrays, but a graph also passes shapes, strings, handles
and lists, and may change variables. So the code here splits each value into the arrays
that vary and a template of the rest (`carry_template.py`), and adds the heap to the
operands and the results.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tff_xla._src.base import errors, jaxprs, scopes
from tff_xla._src.base.types import Array, PyTree, Size
from tff_xla._src.frontends.tensorflow.interpreter import carry_template
from tff_xla._src.frontends.tensorflow.interpreter.carry_template import abstract
from tff_xla._src.frontends.tensorflow.values import Handle, resources, tensors, to_jax
from tff_xla._src.passes import padding
from tff_xla._src.values import sequences

Step = Callable[[list[Any], jax.Array], list[Any]]  # From the state and an index.

_depth = contextvars.ContextVar("depth", default=0)


def _identities(tree: PyTree) -> set[int]:
    return set(map(id, jax.tree.leaves(tree)))


def _is_inner(x: object, outside: Collection[int]) -> bool:
    """Tells whether `x` has to leave a trace as one of its results."""
    if id(x) in outside or isinstance(x, np.ndarray | tensors.Sizes | Handle):
        return False
    if not tensors.is_number(x):
        raise errors.NotCompilableError("a dataset leaves a branch or a loop")
    return True


class _Captured:
    """A function traced on a template. `result` is the template of its result."""

    def __init__(self, fn: Callable[[PyTree], PyTree], template: PyTree) -> None:
        outside = _identities(template)

        def flat(arrays: list[jax.Array]) -> list[jax.Array]:
            result = fn(carry_template.insert(template, arrays))
            self.result = jax.tree.map(
                lambda x: abstract(x) if _is_inner(x, outside) else x, result
            )
            return carry_template.extract(self.result, result)

        self._traced, self._consts = jaxprs.trace(flat, carry_template.avals(template))

    def __call__(self, arrays: Sequence[ArrayLike]) -> PyTree:
        return carry_template.insert(self.result, self._traced(self._consts, arrays))


def switch(
    index: Array, branches: Sequence[Callable[[PyTree], PyTree]], operands: PyTree
) -> list[Any]:
    """Returns `branches[index](operands)` for a traced index."""
    before = resources.Snapshot()

    def capture(branch: Callable[[PyTree], PyTree]) -> _Captured:
        return _Captured(
            lambda both: before.run(lambda: branch(both[0]), both[1]),
            [operands, before.states],
        )

    captured = list(map(capture, branches))
    template = functools.reduce(carry_template.join, [c.result for c in captured])
    arrays = lax.switch(
        index, [lambda c=c: carry_template.extract(template, c([])) for c in captured]
    )
    results, states = carry_template.insert(template, arrays)
    before.commit(states)
    return results


class Loop:
    """A step, traced until it is clear what it changes.

    Args:
      step: Returns the next state; it may use the heap.
      state: The state before the first step.
      constant: The positions that are expected to stay, if they hold tensors.
      writes: Whether variables are expected to change. A good guess saves a trace.
    """

    def __init__(
        self,
        step: Step,
        state: Sequence[object],
        constant: Collection[int],
        writes: bool,
    ) -> None:
        self._before = before = resources.Snapshot()
        self._start = [list(state), before.states]
        self.template = [
            [x if i in constant else abstract(x) for i, x in enumerate(state)],
            list(map(abstract, before.states)) if writes else before.states,
        ]
        index = carry_template.Varying((), np.dtype(np.int32))
        while True:
            self._step = _Captured(
                lambda x: before.run(lambda: list(step(x[0], x[2])), x[1]),
                [*self.template, index],
            )
            joined = carry_template.join(self.template, self._step.result)
            if carry_template.equal(joined, self.template):
                break
            self.template = joined

    def _advance(
        self, arrays: list[jax.Array], index: jax.Array | np.int32
    ) -> list[jax.Array]:
        return carry_template.extract(self.template, self._step([*arrays, index]))

    def _run(self, loop: Callable[[list[jax.Array]], list[jax.Array]]) -> list[Any]:
        arrays = loop(carry_template.extract(self.template, self._start))
        state, states = carry_template.insert(self.template, arrays)
        self._before.commit(states)
        return state

    def fold(self, length: jax.Array, capacity: Size | None) -> list[Any]:
        """Returns the state after a number of steps that is a tensor."""
        return self._run(lambda x: sequences.fold(self._advance, x, length, capacity))

    def repeat(self, count: Any) -> list[Any]:
        """Returns the state after `count` steps."""

        def step(arrays: list[Any], index: jax.Array) -> Any:
            return self._advance(arrays, index), None

        # `scan` takes a symbolic length from its operands, but not as `length`.
        return self._run(lambda x: lax.scan(step, x, lax.iota(np.int32, count))[0])

    def run_while(self, test: Callable[[list[Any], jax.Array], jax.Array]) -> list[Any]:
        """Returns the first state for which `test(state, index)` is false."""

        def again(loop: PyTree) -> jax.Array:
            return test(carry_template.insert(self.template, loop[0])[0], loop[1])

        def step(loop: Any) -> Any:
            return self._advance(*loop), loop[1] + 1

        return self._run(lambda x: lax.while_loop(again, step, (x, np.int32(0)))[0])


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Kept:
    """A value that leaves a padded call as a part of the structure."""

    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept) and tensors.same(self.value, other.value)

    def __hash__(self) -> int:
        return 0


def depth() -> int:
    """Returns how many calls of `call_padded` are being traced."""
    return _depth.get()


def call_padded(
    fn: Callable[[PyTree], PyTree], values: PyTree, outside: PyTree
) -> PyTree:
    """Returns `fn(values)`, where it sees the contents of each `Padded`.

    `outside` holds what `fn` may return unchanged. Results may be `Padded`.
    """
    if not any(map(padding.is_padded, jax.tree.leaves(values, padding.is_padded))):
        return fn(values)
    before = resources.Snapshot()
    outer = _identities([outside, values, before.states])
    structures = set()

    def call(keep_numbers: bool, values: PyTree) -> PyTree:
        def leave(x: Any) -> Any:
            kept = not (isinstance(x, tensors.Sizes) or _is_inner(x, outer))
            if kept and (keep_numbers or not tensors.is_number(x)):
                return _Kept(x)
            return to_jax(x)

        result = jax.tree.map(leave, before.run(lambda: fn(values), before.states))
        structures.add(jax.tree.structure(result))
        return result

    with scopes.setting(_depth, depth() + 1):
        try:
            result = padding.call(functools.partial(call, True), values)
        except errors.NotCompilableError:
            if len(structures) < 2:
                raise
            # It was traced for several sizes, and what is known differs between them.
            result = padding.call(functools.partial(call, False), values)
    result, states = jax.tree.map(
        lambda x: x.value if isinstance(x, _Kept) else x,
        result,
        is_leaf=lambda x: isinstance(x, _Kept),
    )
    before.commit(states)
    return result
