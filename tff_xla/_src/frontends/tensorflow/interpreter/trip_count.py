"""Finds out how often a `While` runs, where it counts up to a known limit."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from tff_xla._src.base.types import Size
from tff_xla._src.frontends.tensorflow.graph import Edge, Function
from tff_xla._src.frontends.tensorflow.interpreter import evaluator
from tff_xla._src.frontends.tensorflow.values import intervals, resources, tensors

_MOST_STEPS = 1024  # For a limit that may be far above the true count.


@dataclasses.dataclass(frozen=True)
class Count:
    """What is known about a loop before it starts."""

    bound: Size | None  # It takes at most this many steps, if not `None`,
    exact: bool  # or exactly as many.
    counters: dict[int, tuple[Size, int]]  # By position: the start and step.


def count(test: Function, body: Function, state: Sequence[object]) -> Count:
    """Reads the test as a conjunction, of which some terms compare a counter."""
    loose: list[Edge] = []  # The limits of which only an interval is known.

    def invariant(function: Function, edge: Edge) -> object:
        """Returns the value on `edge`, if it is the same in all steps."""
        part = function.computing(edge)
        if not all(
            i in body.unchanged and tensors.is_number(state[i]) for i in part.used
        ):
            return None
        if resources.may_write(part) or "ReadVariableOp" in part.ops:
            return None
        return evaluator.call(part, state)[0]

    counters = {}
    for i, edge in enumerate(body.results):
        node = body.producer(edge, "Add", "AddV2")
        if node and body.source(node.inputs[0]) == i:
            if (start := _integer(state[i])) is None:
                continue
            step = _integer(invariant(body, node.inputs[1]))
            if isinstance(step, int) and step:
                counters[i] = start, step

    def steps(term: Edge | None) -> Size | None:
        if not (node := test.producer(term, *_COMPARISONS)):
            return None
        position = test.source(node.inputs[0])
        if not isinstance(position, int) or position not in counters:
            return None
        (start, step), (sign, slack) = counters[position], _COMPARISONS[node.op]
        if step * sign < 0:
            return None
        limit: Any = _integer(given := invariant(test, node.inputs[1]))
        if limit is None:
            if not isinstance(given, intervals.Bounded) or given.shape:
                return None
            limit = given.interval[sign > 0]
            if tensors.is_symbolic(start) or (limit - start) * sign > _MOST_STEPS:
                return None
            loose.append(node.inputs[1])
        span = (limit - start) * sign + slack
        return jax.core.max_dim((span + abs(step) - 1) // abs(step), 0)

    terms, pending = [], [test.results[0]]
    while pending:
        if node := test.producer(edge := pending.pop(), "LogicalAnd"):
            pending += node.inputs
        else:
            terms.append(steps(edge))
    bounds = [term for term in terms if term is not None]
    bound = functools.reduce(jax.core.min_dim, bounds) if bounds else None
    exact = not (test.effects or loose) and len(bounds) == len(terms)
    return Count(bound, exact, counters)


# The direction in which the counter must move, and whether it may reach the limit.
_COMPARISONS = {
    "Less": (1, 0),
    "LessEqual": (1, 1),
    "Greater": (-1, 0),
    "GreaterEqual": (-1, 1),
}


def _integer(x: object) -> Size | None:
    """Returns a signed integer scalar, if it is known."""
    if not tensors.is_number(x) or x.shape or x.dtype.kind != "i":
        return None
    return tensors.size(x) if tensors.is_static(x) else None
