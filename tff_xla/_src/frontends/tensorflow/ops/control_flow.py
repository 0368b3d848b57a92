"""Calls, branches and loops; constants, and the ops that only pass their inputs on.

A branch or a loop is run by Python where its condition is known, and otherwise by XLA.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.base import compat, errors
from tff_xla._src.base.types import Array, Size
from tff_xla._src.frontends.tensorflow.datasets import iterators
from tff_xla._src.frontends.tensorflow.graph import Function, Node, raw_rule
from tff_xla._src.frontends.tensorflow.interpreter import (
    evaluator,
    growth,
    nested_trace,
    trip_count,
)
from tff_xla._src.frontends.tensorflow.values import Tensor, resources, tensors, to_jax
from tff_xla._src.frontends.tensorflow.values.tensor_list import Buffer
from tff_xla._src.passes import effects

_MAX_UNROLLED = 128


def _truth(x: Tensor) -> Array:
    """Returns a NumPy bool if the condition is known, and else a tracer."""
    if x.ndim:
        x = tensors.from_sizes(np.prod(np.array(x.shape, object)), np.int32)
    if (value := tensors.known(x)) is not None:
        return np.array(bool(value.item()))
    return to_jax(x).astype(bool)


def _branch(
    node: Node, index: Array, names: Sequence[str], args: Sequence[object]
) -> list[object]:
    functions = [node.library[name].returning(node.wanted) for name in names]
    if (known := tensors.known(index)) is not None:
        return evaluator.call(functions[int(known)], args)
    branches = [functools.partial(evaluator.call, function) for function in functions]
    grown = growth.of_branches(functions)
    operands = grown.reserve(args, 1) if grown else list(args)
    results = nested_trace.switch(index.astype(np.int32), branches, operands)
    return growth.released(results, args)


@raw_rule("If", "StatelessIf")
def _if(node: Node, condition: Tensor, *args: object) -> list[object]:
    names = node["else_branch"], node["then_branch"]
    return _branch(node, _truth(condition), names, args)


@raw_rule("Case", "StatelessCase")
def _case(node: Node, index: Tensor, *args: object) -> list[object]:
    last, known = len(node["branches"]) - 1, tensors.known(index)
    xp, (index,) = tensors.namespace(index if known is None else known)
    index = xp.where((index < 0) | (index > last), last, index)
    return _branch(node, index, node["branches"], args)


@raw_rule("While", "StatelessWhile")
def _while(node: Node, *args: object) -> list[object]:
    test, body = node.function("cond"), node.function("body")
    # A loop that was differentiated saves far more than its gradient reads.
    live = node.wanted | test.used
    while not body.returning(live).used <= live:
        live = live | body.returning(live).used
    body = body.returning(live)
    state = [x if i in live else None for i, x in enumerate(args)]

    def goes_on(state: Sequence[object]) -> Array:
        return _truth(evaluator.call(test, state)[0])

    again = goes_on(state)
    certain = compat.is_tracing() and tensors.same(again, np.array(True))
    if certain and (rest := iterators.exhaust(test, body, state)) is not None:
        state = growth.released(evaluator.call(body, rest), args)
        again = goes_on(state)
    if not compat.is_tracing() or tensors.same(again, np.array(False)):
        while again:
            again = goes_on(state := evaluator.call(body, state))
        return state
    try:
        return [  # The room that was made in a list has been used up.
            x.replace(has_room=False) if i not in body.unchanged and _is_sized(x) else x
            for i, x in enumerate(
                growth.released(_rolled(test, body, state, again), args)
            )
        ]
    except errors.NotCompilableError:
        # Shapes may depend on the step, if the steps are known and few.
        bound = trip_count.count(test, body, state).bound
        if isinstance(bound, int) and bound > _MAX_UNROLLED:
            raise
        for _ in range(_MAX_UNROLLED + 1):
            if not isinstance(again, np.ndarray):
                break
            if not again:
                return state
            again = goes_on(state := evaluator.call(body, state))
        raise


def _is_sized(x: object) -> bool:
    return isinstance(x, Buffer) and x.has_room and x.capacity != x.limit


def _rolled(
    test: Function, body: Function, state: list[Any], again: Array
) -> list[Any]:
    """Makes the loop one of XLA's, with a length if there is a way to know it."""
    count = trip_count.count(test, body, state)
    state = [_with_room(x, i, body, count.bound) for i, x in enumerate(state)]
    grown = growth.of_loop(body)
    is_short = (
        count.exact and isinstance(count.bound, int) and count.bound <= _MAX_UNROLLED
    )
    if not grown or (
        is_short and not grown.in_branch
    ):  # Unrolled, its length is known.
        return _loop(test, body, state, again, count)
    final = _loop(test, body, grown.reserve(state, count.bound), again, count)
    grown.bound(state, count.bound, final)
    return final


def _loop(
    test: Function,
    body: Function,
    state: list[Any],
    again: Array,
    count: trip_count.Count,
) -> list[Any]:
    writes = resources.may_write(body) or resources.may_write(test)
    if count.exact and count.bound is not None:
        loop = nested_trace.Loop(
            lambda state, _: evaluator.call(body, state), state, body.unchanged, writes
        )
        final = loop.repeat(count.bound)
        for i, (start, step) in count.counters.items():
            final[i] = tensors.from_sizes(start + step * count.bound, state[i].dtype)
        return final

    def step_and_test(both: list[object], _: jax.Array) -> list[Any]:
        state = evaluator.call(body, both[:-1])
        return [*state, _truth(evaluator.call(test, state)[0])]

    loop = nested_trace.Loop(step_and_test, [*state, again], body.unchanged, writes)
    return loop.run_while(lambda both, _: jnp.asarray(both[-1]))[:-1]


def _with_room(x: object, position: int, body: Function, steps: Size | None) -> object:
    """Sizes an empty list to which each step pushes once."""
    node = body.producer(body.results[position], "TensorListPushBack")
    if (
        steps is not None
        and isinstance(x, Buffer)
        and node is not None
        and body.source(node.inputs[0]) == position
        and tensors.same(x.length, np.array(0, np.int32))
    ):
        return x.replace(capacity=steps, has_room=True, slots=None)
    return x


@raw_rule("Const", "HostConst")
def _constant(node: Node) -> np.ndarray:
    return node["value"]


@raw_rule("Placeholder")
def _placeholder(node: Node) -> None:
    raise ValueError(f"The placeholder `{node.name}` is not bound to a parameter.")


@raw_rule("NoOp")
def _nothing(node: Node) -> None:
    """It is in the graph only to order other nodes."""


@raw_rule(
    "DeepCopy",
    "GuaranteeConst",
    "Identity",
    "IdentityN",
    "PlaceholderWithDefault",
    "PreventGradient",
    "Snapshot",
    "StopGradient",
)
def _identity(node: Node, *values: object) -> tuple[object, ...]:
    return values


@raw_rule("EnsureShape")
def _ensure_shape(node: Node, x: Tensor) -> Tensor:
    if (wanted := node["shape"]) is None:
        return x
    message = f"A tensor does not have the expected shape {list(wanted)}."
    effects.check(len(wanted) == x.ndim, message)
    for size, want in zip(x.shape, wanted, strict=False):
        if want is not None and size != want:
            effects.check(tensors.scalar(size) == want, message)
    return x


@raw_rule("PartitionedCall", "StatefulPartitionedCall")
def _call(node: Node, *args: object) -> list[object]:
    return evaluator.call(node.function("f").returning(node.wanted), args)
