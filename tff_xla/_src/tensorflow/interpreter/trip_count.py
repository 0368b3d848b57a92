"""Finds out how often a `While` runs, where it counts up to a known limit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tff_xla._src.tensorflow.graph import graphs
from tff_xla._src.tensorflow.interpreter import evaluator
from tff_xla._src.tensorflow.values import resources, tensors


@dataclasses.dataclass(frozen=True)
class Count:
    """What is known about a loop before it starts."""

    bound: tensors.Size  # It takes at most this many steps, if not `None`,
    exact: bool  # or exactly as many.
    counters: dict[int, tuple[tensors.Size, int]]  # By position: the start and step.


def count(test: graphs.Function, body: graphs.Function, state: Sequence[Any]) -> Count:
    """Reads the test as a conjunction, of which some terms compare a counter."""

    def invariant(function: graphs.Function, edge: graphs.Edge) -> tensors.Size | None:
        part = function.computing(edge)
        if not all(
            i in body.unchanged and tensors.is_number(state[i]) for i in part.used
        ):
            return None
        if resources.may_write(part) or "ReadVariableOp" in part.ops:
            return None
        return _integer(evaluator.call(part, state)[0])

    counters = {}
    for i, edge in enumerate(body.results):
        node = body.source(edge)
        adds = isinstance(node, graphs.Node) and node.op in ("Add", "AddV2")
        if adds and isinstance(node, graphs.Node) and body.source(node.inputs[0]) == i:
            start = _integer(state[i])
            step = None if start is None else invariant(body, node.inputs[1])
            if isinstance(step, int) and step:
                counters[i] = start, step

    def steps(node: Any) -> tensors.Size | None:
        if not isinstance(node, graphs.Node) or node.op not in _COMPARISONS:
            return None
        position = test.source(node.inputs[0])
        if not isinstance(position, int) or position not in counters:
            return None
        (start, step), (sign, slack) = counters[position], _COMPARISONS[node.op]
        if step * sign < 0 or (limit := invariant(test, node.inputs[1])) is None:
            return None
        span = (limit - start) * sign + slack
        return jax.core.max_dim((span + abs(step) - 1) // abs(step), 0)

    terms, pending = [], [test.results[0]]
    while pending:
        node = test.source(pending.pop())
        if isinstance(node, graphs.Node) and node.op == "LogicalAnd":
            pending += node.inputs
        else:
            terms.append(steps(node))
    bound = None
    for term in terms:
        if term is not None:
            bound = term if bound is None else jax.core.min_dim(bound, term)
    exact = not test.effects and all(term is not None for term in terms)
    return Count(bound, exact, counters)


# The direction in which the counter must move, and whether it may reach the limit.
_COMPARISONS = {
    "Less": (1, 0),
    "LessEqual": (1, 1),
    "Greater": (-1, 0),
    "GreaterEqual": (-1, 1),
}


def _integer(x: Any) -> tensors.Size | None:
    """Returns a signed integer scalar, if it is known."""
    if (
        not tensors.is_number(x)
        or x.shape
        or not np.issubdtype(x.dtype, np.signedinteger)
    ):
        return None
    known = isinstance(x, tensors.Sizes) or tensors.known(x) is not None
    return tensors.size(x) if known else None
