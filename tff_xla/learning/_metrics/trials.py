"""Traces a loss for batches of several sizes."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from tff_xla.learning._federated import PyTree
from tff_xla.learning._metrics import graphs

# Numbers of examples that models have no axes of, and then ones that any model takes.
_ROWS = 22, 26, 34, 2, 4, 6, 1
_LENGTHS = 8, 16, 3, 24  # For the batch's other varying axes.
_LEAK = (
    "The loss stores an array outside itself, such as a PRNG key that it splits. It is "
    "traced, so that would not happen at each step. For random numbers give it a "
    "parameter `key`, and keep other arrays in the model's `state`."
)


class Trial(NamedTuple):
    """One trace."""

    rows: int
    length: int
    jaxpr: graphs.Jaxpr
    shapes: PyTree  # Of the results.


Trace = Callable[[int, int], tuple[graphs.Jaxpr, PyTree]]


def candidates(has_lengths: bool) -> list[tuple[int, int]]:
    """Returns the numbers of examples and the lengths to try, in their order."""
    lengths = _LENGTHS if has_lengths else _LENGTHS[:1]
    return [(rows, length) for length in lengths for rows in _ROWS]


class Trials:
    """Makes each trace once, and only when it is needed."""

    def __init__(self, trace: Trace, has_lengths: bool) -> None:
        self._trace, self._errors = trace, list[Exception]()
        self._in_trace: bool | None = None  # Whether the first trace held tracers.
        self.at = functools.cache(self._at)
        tried = itertools.starmap(self.at, candidates(has_lengths))
        if (first := next(filter(None, tried), None)) is None:
            raise self._errors[0]
        self.first = first
        lengths = _LENGTHS if has_lengths else ()
        others = (self.at(first.rows, n) for n in lengths if n != first.length)
        self.longer = next(filter(None, others), None)

    def others(self) -> Iterator[Trial]:
        """Yields the trials that differ from the first in the number of examples."""
        tried = (self.at(n, self.first.length) for n in _ROWS if n != self.first.rows)
        return filter(None, tried)

    def _at(self, rows: int, length: int) -> Trial | None:
        try:
            trial = Trial(rows, length, *self._trace(rows, length))
        except jax.errors.UnexpectedTracerError as error:
            raise ValueError(_LEAK) from error
        except Exception as error:  # The loss may not take these sizes.
            self._errors.append(error)
            return None
        held = any(isinstance(x, jax.core.Tracer) for x in trial.jaxpr.consts)
        if self._in_trace is None:
            self._in_trace = held
        if held and not self._in_trace:  # An earlier trace left it behind.
            raise ValueError(_LEAK)
        return trial
