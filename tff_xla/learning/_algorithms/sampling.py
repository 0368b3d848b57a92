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

    def __init__(self, total: int, size: int, seed: int, poisson: bool) -> None:
        self._total, self._size, self._seed = total, size, seed
        self.poisson = poisson
        self._warned: set[float | None] = set()

    def start(self, initialize: Callable[[int], T]) -> T:
        """Returns the first state."""
        with mechanisms.listening(self._on_private):
            return initialize(self._seed)

    def run(self, number: int, one_round: Callable[[np.ndarray], T]) -> T:
        """Calls `one_round` with the positions of that round's clients.

        If the round turns out to be private, it starts again with a Poisson sample.
        """
        with contextlib.suppress(_NeedsPoisson):
            return self._attempt(number, one_round)
        return self._attempt(number, one_round)

    def _attempt(self, number: int, one_round: Callable[[np.ndarray], T]) -> T:
        rng, size = np.random.default_rng([self._seed, number]), self._size
        if poisson := self.poisson:
            size = rng.binomial(self._total, size / self._total)

        def listener(mechanism: mechanisms.Mechanism) -> None:
            self._on_private(mechanism)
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
            return one_round(np.sort(rng.choice(self._total, size, replace=False)))

    def _on_private(self, mechanism: mechanisms.Mechanism) -> None:
        self.poisson, expected = True, mechanism.cohort_size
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
