"""Draws cohorts, and holds them against what a private aggregator expects."""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from tff_xla.learning._aggregators import mechanisms

_T = TypeVar("_T")
_UNLIKELY = math.log(1e8)
_ALIKE = 10  # Different cohorts of one size, which chance all but never gives.


class _NeedsPoisson(BaseException):
    """Stops a private round before it runs on a cohort of fixed size."""


class Sampler:
    """Draws cohorts of a fixed size until it hears of a private aggregator."""

    def __init__(self, total: int, size: int, seed: int, poisson: bool) -> None:
        self._total, self._size, self._seed = total, size, seed
        self.poisson = poisson
        self._warned: set[float | None] = set()

    def start(self, initialize: Callable[[int], _T]) -> _T:
        """Returns the first state."""
        with mechanisms.listening(self._hear):
            return initialize(self._seed)

    def run(self, number: int, one_round: Callable[[np.ndarray], _T]) -> _T:
        """Calls `one_round` with the positions of that round's clients."""
        with contextlib.suppress(_NeedsPoisson):
            return self._attempt(number, one_round)
        return self._attempt(number, one_round)

    def _attempt(self, number: int, one_round: Callable[[np.ndarray], _T]) -> _T:
        rng, size = np.random.default_rng([self._seed, number]), self._size
        if poisson := self.poisson:
            size = rng.binomial(self._total, size / self._total)

        def hear(mechanism: mechanisms.Mechanism) -> None:
            self._hear(mechanism)
            if not poisson:
                raise _NeedsPoisson
            if mechanism.clients not in (None, size):
                self._warn_once(
                    None,
                    f"Poisson sampling drew {size} clients, but the process gave its "
                    f"private aggregator {mechanism.clients}, so `epsilon` may not "
                    "hold. Pass each cohort on as it is.",
                )

        with mechanisms.listening(hear):
            return one_round(np.sort(rng.choice(self._total, size, replace=False)))

    def _hear(self, mechanism: mechanisms.Mechanism) -> None:
        self.poisson, expected = True, mechanism.cohort_size
        if expected is not None and not math.isclose(expected, self._size):
            self._warn_once(expected, _mismatch(expected, self._size))

    def _warn_once(self, topic: float | None, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


class Tally:
    """Watches the cohorts that `train` does not know to be private."""

    def __init__(self, expected: float) -> None:
        self._expected, self._rounds, self._clients = expected, 0, 0
        self._sizes: set[int] = set()
        self._cohorts: set[frozenset[Hashable]] = set()
        self._warned = False

    def add(self, ids: Sequence[Hashable]) -> None:
        """Warns once Poisson sampling cannot explain the sizes."""
        if not self._warned and (doubt := self._other_mean(ids) or self._fixed(ids)):
            warnings.warn(doubt, stacklevel=4)
            self._warned = True

    def _other_mean(self, ids: Sequence[Hashable]) -> str | None:
        self._rounds, self._clients = self._rounds + 1, self._clients + len(ids)
        seen, mean = self._clients, self._rounds * self._expected
        if seen * math.log(max(seen, 1) / mean) - seen + mean <= _UNLIKELY:  # Chernoff.
            return None
        return _mismatch(self._expected, seen / self._rounds)

    def _fixed(self, ids: Sequence[Hashable]) -> str | None:
        """One cohort that repeats may be the whole population, which is fine."""
        self._sizes.add(len(ids))
        if len(self._sizes) == 1:
            self._cohorts.add(frozenset(ids))
        if len(self._cohorts) < _ALIKE:
            return None
        return (
            f"The private aggregator's cohorts all have {len(ids)} clients, but "
            "`epsilon` holds only under Poisson sampling. Let each client join on its "
            "own, or give a process that wraps this one its `settings` for `train`."
        )


def _mismatch(expected: float, actual: float) -> str:
    return (
        f"The private aggregator's `cohort_size` is {expected:.10g}, but cohorts have "
        f"{actual:.10g} clients on average, so its result is {actual / expected:.3g} "
        "times their mean. Use one number for the aggregator, the cohorts and "
        "`epsilon`."
    )
