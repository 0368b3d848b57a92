"""Draws cohorts, and warns if they are not what a private aggregator expects.

`epsilon` holds only under Poisson sampling, where each client joins on its own and the
cohort's size varies. `_aggregators/mechanisms.py` says how privacy is detected.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from tff_xla.learning._aggregators import mechanisms
from tff_xla.learning._federated import T

_UNLIKELY = math.log(1e8)  # Sizes are suspect if chance gives them once in 1e8 runs.
_ALIKE = 10  # Different cohorts of one size, which chance all but never gives.


class _NeedsPoisson(BaseException):
    """Stops a private round before it runs on a cohort of fixed size.

    It is no `Exception`, so that a user's process does not catch it by accident.
    """


class Sampler:
    """Draws cohorts of a fixed size until a private aggregator is announced."""

    def __init__(
        self, total: int, size: int, seed: int, poisson: bool, dropout: float
    ) -> None:
        self._total, self._size, self._seed, self._dropout = total, size, seed, dropout
        self.poisson = poisson
        self.period: int | None = None  # If set, clients take turns, as DP-FTRL needs.
        self.mechanisms: list[mechanisms.Mechanism] = []  # Those of the last round.
        self._warned: set[float | None] = set()

    def start(self, initialize: Callable[[int], T]) -> T:
        """Returns the first state."""
        with mechanisms.listening(self._on_private):
            return initialize(self._seed)

    def run(self, number: int, one_round: Callable[[np.ndarray, int], T]) -> T:
        """Calls `one_round` with the positions of the clients, and how many were asked.

        If the round turns out to be private, it starts again with a Poisson sample.
        """
        with contextlib.suppress(_NeedsPoisson):
            return self._attempt(number, one_round)
        return self._attempt(number, one_round)

    def remaining(self, number: int, count: int) -> np.ndarray:
        """Returns a mask of the clients that do not drop out of a round."""
        return (
            np.random.default_rng([self._seed, number, 1]).random(count)
            >= self._dropout
        )

    def _draw(self, number: int) -> np.ndarray:
        rng, size = np.random.default_rng([self._seed, number]), self._size
        if self.period:
            epoch, place = divmod(number - 1, self.period)
            order = np.random.default_rng([self._seed, epoch, 2]).permutation(
                self._total
            )
            return np.sort(order[place * size :][:size])
        if self.poisson:
            size = rng.binomial(self._total, size / self._total)
        return np.sort(rng.choice(self._total, size, replace=False))

    def _attempt(self, number: int, one_round: Callable[[np.ndarray, int], T]) -> T:
        asked, poisson, self.mechanisms = self._draw(number), self.poisson, []
        chosen = asked[self.remaining(number, len(asked))]
        size = len(chosen)

        def listener(mechanism: mechanisms.Mechanism) -> None:
            self._on_private(mechanism)
            self.mechanisms.append(mechanism)
            if not poisson:
                raise _NeedsPoisson
            if mechanism.clients not in (None, size):
                self._warn_once(
                    None,
                    f"Poisson sampling drew {size} clients, but the process gave its "
                    f"private aggregator {mechanism.clients}, so `epsilon` may not "
                    "hold. Pass each cohort on as it is.",
                )

        with mechanisms.listening(listener):
            return one_round(chosen, len(asked))

    def _on_private(self, mechanism: mechanisms.Mechanism) -> None:
        self.poisson, expected = True, mechanism.cohort_size
        if mechanism.period:
            self.period = mechanism.period
            if self.period * self._size > self._total:
                raise ValueError(
                    f"`private_ftrl` expects {self.period} rounds without a client "
                    f"taking part twice, but {self._total} clients do not fill as many "
                    f"cohorts of {self._size}. Give it the same sizes as `train`."
                )
        if expected is not None and not math.isclose(expected, self._size):
            self._warn_once(expected, _mismatch(expected, self._size))

    def _warn_once(self, topic: float | None, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)


class SizeMonitor:
    """Checks the sizes of private cohorts that `Sampler` did not draw as such."""

    def __init__(self, expected: float) -> None:
        self._expected, self._rounds, self._clients = expected, 0, 0
        self._sizes: set[int] = set()
        self._cohorts: set[frozenset[Hashable]] = set()
        self._warned = False

    def add(self, ids: Sequence[Hashable]) -> None:
        """Warns once Poisson sampling cannot explain the sizes."""
        if not self._warned and (message := self._other_mean(ids) or self._fixed(ids)):
            warnings.warn(message, stacklevel=4)
            self._warned = True

    def _other_mean(self, ids: Sequence[Hashable]) -> str | None:
        """Returns a warning if a Chernoff bound rules out the expected mean size."""
        self._rounds, self._clients = self._rounds + 1, self._clients + len(ids)
        seen, mean = self._clients, self._rounds * self._expected
        if seen * math.log(max(seen, 1) / mean) - seen + mean <= _UNLIKELY:
            return None
        return _mismatch(self._expected, seen / self._rounds)

    def _fixed(self, ids: Sequence[Hashable]) -> str | None:
        """Returns a warning if many cohorts have had one size.

        Only different ones count: one that repeats may be the whole population.
        """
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
