"""How much privacy a training spends, from `dp-accounting`."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tff_xla.learning import _checks

_MOST_NOISE = 1e6
_TOLERANCE = 2e-4 / _MOST_NOISE  # Of the inverse of a noise multiplier.


def epsilon(
    noise_multiplier: float,
    *,
    rounds: int,
    cohort_size: float,
    population_size: int,
    delta: float,
    accountant: str = "rdp",
    ftrl: bool = False,
) -> float:
    """Computes how much privacy a training with `private_mean` would spend.

    The bound is for adding or removing one client. It assumes Poisson sampling, which
    `train` does: each client joins each round on its own, with the probability
    `cohort_size / population_size`. It does not hold for cohorts of a fixed size. So
    plan with this function, and report `State.epsilon`, which counts what has happened.

    Args:
        noise_multiplier: That of `private_mean`.
        rounds: The number of rounds.
        cohort_size: The expected number of clients in a round.
        population_size: The number of clients that the cohorts are drawn from.
        delta: The δ of (ε, δ)-differential privacy; at least 0 and below 1.
        accountant: That of `dp-accounting` to use: `"rdp"`, for Rényi differential
            privacy, or `"pld"`, for privacy loss distributions. The second gives a
            smaller ε for the same run, and takes longer.
        ftrl: Whether the run uses `private_ftrl`. The bound is then for replacing one
            client's updates by zeros, and assumes no sampling.

    Returns:
        The ε. Smaller is more private.

    Examples:
        >>> run = {"rounds": 1000, "cohort_size": 100, "population_size": 10_000}
        >>> round(learning.epsilon(2.0, delta=1e-5, **run), 1)
        0.7
    """
    multiplier = _checks.within("noise_multiplier", noise_multiplier)
    rate, count = _releases(rounds, cohort_size, population_size, ftrl)
    return spent([(multiplier, rate, count)], delta, accountant)


def _releases(
    rounds: int, cohort_size: float, population_size: int, ftrl: bool
) -> tuple[float, int]:
    """Returns the rate of sampling of a training's Gaussian releases, and how many."""
    rounds = _checks.count("rounds", rounds)
    size = _checks.count("population_size", population_size)
    if not ftrl:
        return cohort_size / size, rounds
    period = size // _checks.count("cohort_size", cohort_size)
    trees, rest = divmod(
        rounds, _checks.count("population_size // cohort_size", period)
    )
    return 1, trees * tree_cost(period, in_turns=True) + tree_cost(rest, in_turns=True)


def spent(
    releases: Iterable[Sequence[float]], delta: float, accountant: str = "rdp"
) -> float:
    """Returns the ε of Gaussian releases, each kind as `(multiplier, rate, count)`."""
    import dp_accounting

    delta = _checks.within("delta", delta, 0, 1)
    kinds = [(float(z), float(rate), int(n)) for z, rate, n in releases if n]
    if any(math.isnan(multiplier) for multiplier, *_ in kinds):
        raise ValueError(
            "The state has had rounds under an earlier release, which kept no record "
            "of their noise, so its ε is not known. If `train` wrote checkpoints of "
            "that run, resume them, which restores the record. Otherwise leave out "
            "`delta`, and work out ε with `learning.epsilon`."
        )
    if accountant == "pld":
        events = [
            dp_accounting.SelfComposedDpEvent(_event(z, q), n) for z, q, n in kinds
        ]
        composed = dp_accounting.ComposedDpEvent(events)
        return float(
            dp_accounting.pld.PLDAccountant().compose(composed).get_epsilon(delta)
        )
    if accountant != "rdp":
        raise ValueError(f"`accountant` must be 'rdp' or 'pld', got {accountant!r}.")
    if not kinds:
        return 0.0
    # Rényi divergences add up, so each kind of release is worked out only once.
    total = sum(count * _one(z, rate).rdp for z, rate, count in kinds)
    orders = _one(*kinds[0][:2]).orders
    return float(dp_accounting.rdp.compute_epsilon(orders, total, delta)[0])


def tree_cost(rounds: int, *, in_turns: bool) -> int:
    """Returns how many Gaussian releases a tree of DP-FTRL is worth, after some rounds.

    It is the sum over the nodes of the square of how often one client can be under
    each: once on each level if clients take turns, and otherwise in every round
    (Kairouz et al., 2021, appendix D).
    """
    levels = range(rounds.bit_length())
    return len(levels) if in_turns else sum((rounds >> k) * 4**k for k in levels)


def _event(multiplier: float, rate: float) -> Any:
    import dp_accounting

    event = dp_accounting.GaussianDpEvent(multiplier)
    return event if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, event)


@functools.lru_cache(4096)
def _one(multiplier: float, rate: float) -> Any:
    from dp_accounting import rdp

    with _quietly():
        return rdp.RdpAccountant().compose(_event(multiplier, rate))


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Hides the log of each Rényi order that is left out. The bound still holds."""

    def matters(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def noise_multiplier(
    *,
    epsilon: float,
    delta: float,
    rounds: int,
    cohort_size: float,
    population_size: int,
    accountant: str = "rdp",
    ftrl: bool = False,
) -> float:
    """Finds the least noise with which a training stays within a privacy budget.

    Args:
        epsilon: The ε to stay within; positive.
        delta: The δ of (ε, δ)-differential privacy; between 0 and 1.
        rounds: As for the function `epsilon`.
        cohort_size: Likewise.
        population_size: Likewise.
        accountant: Likewise.
        ftrl: Likewise.

    Returns:
        The multiplier for `private_mean`, or with `ftrl` for `private_ftrl`. It is at
        most one part in a thousand above the least.

    Examples:
        >>> run = {"rounds": 1000, "cohort_size": 100, "population_size": 10_000}
        >>> round(learning.noise_multiplier(epsilon=0.7, delta=1e-5, **run), 1)
        2.0
    """
    import dp_accounting as dp

    budget = _checks.positive("epsilon", epsilon)
    delta = _checks.positive("delta", delta)
    rate, count = _releases(rounds, cohort_size, population_size, ftrl)
    if spent([(_MOST_NOISE, rate, count)], delta, accountant) > budget:
        raise ValueError(f"No noise gives an ε as small as {budget}. Raise it or δ.")
    # The search goes up from its lower end. It is over the multiplier's inverse, so
    # that it starts with much noise: the accountants are slow with little.
    with _quietly():
        inverse = dp.calibrate_dp_mechanism(
            dp.pld.PLDAccountant if accountant == "pld" else dp.rdp.RdpAccountant,
            lambda inverse: dp.SelfComposedDpEvent(_event(1 / inverse, rate), count),
            budget,
            delta,
            dp.LowerEndpointAndGuess(1 / _MOST_NOISE, 0.25),
            tol=_TOLERANCE,
        )
    return (1 + 1e-6) / inverse  # An aggregator's float32 of it may be rounded down.
