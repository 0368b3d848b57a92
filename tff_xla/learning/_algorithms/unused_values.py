"""Finds the hyperparameters that a round does not depend on, from its steps' jaxprs."""

import dataclasses
import itertools
import queue
from collections.abc import Callable
from typing import Any

import jax

from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._algorithms.trainer import Message
from tff_xla.learning._federated import PyTree
from tff_xla.learning._metrics import graphs


def of(process: Process) -> set[str]:
    """Traces the round of a process that has hyperparameters once more."""
    found = queue.SimpleQueue[Any]()  # Not a list: a captured function may get a copy.
    round = process._round

    def watched(step: Callable[[PyTree], PyTree], values: dict[str, Any]) -> PyTree:
        graph = graphs.flattened([jax.make_jaxpr(step)(values)])
        read = graphs.ancestors(graph, graph.outputs)
        found.put(itertools.compress(sorted(values), (x in read for x in graph.inputs)))
        return step(values)

    def client_step(message: Message, *rest: PyTree) -> PyTree:
        return watched(
            lambda x: round.client_step(message._replace(values=x), *rest),
            message.values,
        )

    def server_step(state: State, values: PyTree, *rest: PyTree) -> PyTree:
        return watched(lambda x: round.server_step(state, x, *rest), values)

    def decide(state: State, values: PyTree, *rest: PyTree) -> PyTree:
        return watched(lambda x: round.decide(state, x, *rest), values)

    dataclasses.replace(
        round, client_step=client_step, decide=decide, server_step=server_step
    ).computation(process.round.type_signature.parameter)
    return set(process._values.common).difference(
        *(found.get() for _ in range(found.qsize()))
    )
