"""Calls a user's sampler, with what it asks for of the run so far."""

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from tff_xla.learning._federated import PyTree
from tff_xla.learning._training.history import EVALUATED, History, Round

Sample = Callable[..., Iterable[object]]
_OF_THE_RUN = {"history", "state"}


class Sampler:
    """The sampler of one run. `reads` has those of `history` and `state` that it takes.

    Args:
        sample: The user's function.
        evaluate_every: The rounds between evaluations, if there are any.
    """

    def __init__(self, sample: Sample, evaluate_every: int | None) -> None:
        if not callable(sample):
            raise TypeError(f"`sampler` must be a function, got {sample!r}.")
        parameters = inspect.signature(sample).parameters.values()
        self.reads = _OF_THE_RUN & {x.name for x in parameters}
        first = [x.name for x in parameters if x.kind < x.VAR_POSITIONAL][:2]
        if misplaced := self.reads & {*first}:
            raise TypeError(
                "The first two arguments of `sampler` are the round and a generator, "
                f"so `{min(misplaced)}` comes after them: "
                f"`def sampler(round, rng, {min(misplaced)})`."
            )
        self._sample, self._evaluate_every = sample, evaluate_every
        self._history, self._count = History(), 0

    def __call__(
        self,
        number: int,
        rng: np.random.Generator,
        state: PyTree,
        past: Sequence[Round],
    ) -> Iterable[object]:
        """Samples for a round, which is later than that of the last call."""
        if "history" in self.reads:
            while self._count < len(past) and past[self._count].row["round"] < number:
                self._history._add(self._as_seen(past[self._count]))
                self._count += 1
        given = {"history": self._history, "state": state}
        return self._sample(number, rng, **{k: given[k] for k in self.reads})

    def _as_seen(self, round: Round) -> Round:
        """Leaves out an evaluation that a round has only since a call ended there."""
        row = copy.deepcopy(round.row)
        if self._evaluate_every and row["round"] % self._evaluate_every:
            row = {k: x for k, x in row.items() if not k.startswith(EVALUATED)}
        return round._replace(row=row)
