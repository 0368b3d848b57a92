"""The form in which the benchmark takes a TFF program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Program:
    """A program, built once and then called in each context."""

    client: Callable[[str], Any]  # From an id to a new dataset, as users make them.
    initialize: Callable[[], Any] | None
    # From a state and a cohort to the next state, and the answer to compare.
    next: Callable[[Any, list[tf.data.Dataset]], tuple[Any, Any]]
    cohort: int = 10
    tolerance: float = 1e-3  # Of the largest value in a tensor of the answer.


def of_process(process: Any, client: Callable[[str], Any], **options: Any) -> Program:
    """Returns the program for a learning process. Its answer is the round's update."""

    def step(state: Any, cohort: list[tf.data.Dataset]) -> tuple[Any, Any]:
        output = process.next(state, cohort)
        weights = (s.global_model_weights.trainable for s in (state, output.state))
        return output.state, (_Update(*weights), output.metrics["client_work"])

    return Program(client, process.initialize, step, **options)


class _Update:
    """The change in the weights, as one vector. It is worked out after the timing."""

    def __init__(self, before: Any, after: Any) -> None:
        self._pairs = list(zip(before, after))

    def __array__(self) -> Any:
        return tf.concat([(b - a).ravel() for a, b in self._pairs], 0).numpy()
