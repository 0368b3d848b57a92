"""How much privacy a training spends, from `dp-accounting`."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator

from tff_xla.learning import _checks

_MOST_NOISE = 1e6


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
    """Computes how much privacy a training with `private_mean` spends.

    The bound is for adding or removing one client. It assumes Poisson sampling, which
    `train` does: each client joins each round on its own, with the probability
    `cohort_size / population_size`. It does not hold for cohorts of a fixed size.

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
    import dp_accounting

    kinds = {
        "rdp": dp_accounting.rdp.RdpAccountant,
        "pld": dp_accounting.pld.PLDAccountant,
    }
    if accountant not in kinds:
        raise ValueError(f"`accountant` must be one of {[*kinds]}, got {accountant!r}.")
    rounds, size = (
        _checks.count("rounds", rounds),
        _checks.count("population_size", population_size),
    )
    event = dp_accounting.GaussianDpEvent(
        _checks.within("noise_multiplier", noise_multiplier)
    )
    if ftrl:
        period = size // _checks.count("cohort_size", cohort_size)
        count = _nodes(rounds, _checks.count("population_size // cohort_size", period))
    else:
        event, count = (
            dp_accounting.PoissonSampledDpEvent(cohort_size / size, event),
            rounds,
        )
    with _quietly():
        spent = kinds[accountant]().compose(event, count)
    return float(spent.get_epsilon(_checks.within("delta", delta, 0, 1)))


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


def _nodes(rounds: int, period: int) -> int:
    """Returns how many nodes of DP-FTRL's trees one client can be under."""
    trees, rest = divmod(rounds, period)
    return trees * period.bit_length() + rest.bit_length()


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
    budget = _checks.positive("epsilon", epsilon)
    spent = functools.partial(
        _epsilon,
        rounds=rounds,
        cohort_size=cohort_size,
        population_size=population_size,
        delta=_checks.positive("delta", delta),
        accountant=accountant,
        ftrl=ftrl,
    )
    high = 4.0  # From above, since the accountants are slow with little noise.
    while spent(high) > budget:
        if (high := 2 * high) > _MOST_NOISE:
            raise ValueError(
                f"No noise gives an ε as small as {budget}. Raise it or δ."
            )
    while spent(low := high / 1.5) <= budget and low > 1 / _MOST_NOISE:
        high = low
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if spent(middle) <= budget else (middle, high)
    return high


_epsilon = epsilon  # There it is hidden by the parameter.


def by_round(
    multiplier: float, rate: float, period: int | None, delta: float
) -> Callable[[int], float]:
    """Returns the function from a number of rounds to `epsilon`, which is quick."""
    import dp_accounting
    from dp_accounting import rdp

    event = dp_accounting.GaussianDpEvent(multiplier)
    with _quietly():
        one = rdp.RdpAccountant().compose(
            event if period else dp_accounting.PoissonSampledDpEvent(rate, event)
        )

    def spent(rounds: int) -> float:
        count = _nodes(rounds, period) if period else rounds
        return float(rdp.compute_epsilon(one.orders, count * one.rdp, delta)[0])

    return spent
