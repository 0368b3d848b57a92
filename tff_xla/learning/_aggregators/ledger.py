"""`Ledger`, the record of what a run has released, from which alone its ε comes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tff_xla.learning._aggregators import accounting, noise
from tff_xla.learning._aggregators.noise import Noise


class Draw(NamedTuple):
    """How `train` has drawn the cohort of the next round."""

    cohort: Any  # A hash of its ids. Another cohort gets no credit.
    rate: Any  # The chance with which each client joined on its own, or 1.
    order: Any  # If the clients take turns, a checksum of their order, or else 0,
    place: Any  # and whose turn it is, from 1 on.


class Ledger(NamedTuple):
    """What the private rounds so far are charged.

    `Process.round` keeps only the first two fields, which have fixed shapes. They are
    enough for a bound without credit for any cohort. `Process.next` keeps the rest.
    """

    releases: Any  # How many rounds have been charged.
    weakest: Any  # A multiplier that holds for each on any cohort, or NaN if unknown.
    # For each kind of Gaussian release: the multiplier, the rate of sampling, a count.
    entries: Any = None
    tree_cost: Any = None  # How much has been charged for DP-FTRL's current tree,
    order: Any = None  # and the `Draw.order` of all its rounds, or 0.
    drawn: Draw | None = None


EMPTY = Ledger(np.int32(0), np.float32(np.inf))


def hashed(ids: Iterable[Hashable]) -> np.uint32:
    """Returns the `Draw.cohort` of some ids. It is never stored, so `hash` will do."""
    return np.uint32(hash(tuple(ids)) % 2**32)


def counted(ledger: Ledger, states: Sequence[Noise]) -> Ledger:
    """Adds a round to the first two fields. `states` are on the host."""
    weakest = _multiplier(states)
    if period := int(states[0].settings.period):
        # `tree_cost` of n rounds with no turns is below 2n², so 2 * period a round.
        weakest /= (2 * period) ** 0.5
    return Ledger(ledger.releases + 1, jnp.minimum(ledger.weakest, np.float32(weakest)))


def entries_of(ledger: Ledger) -> np.ndarray:
    """Returns what is charged, as `accounting.spent` takes it."""
    if ledger.entries is not None:
        return np.asarray(ledger.entries, float)
    if not (releases := int(ledger.releases)):
        return np.zeros((0, 3))
    return np.array([[noise.together([ledger.weakest]), 1, releases]])


def charged(
    before: Ledger, after: Ledger, states: Sequence[Noise], cohort: np.uint32
) -> Ledger:
    """Fills in `after`, for the round that left the aggregator in these `states`."""
    entries, multiplier = entries_of(before), _multiplier(states)
    drawn = before.drawn if before.drawn and before.drawn.cohort == cohort else None
    if not states[0].settings.period:
        rate = float(drawn.rate) if drawn else 1
        return after._replace(entries=_added(entries, multiplier, rate, 1))
    place = int(states[0].place)
    order = drawn.order if drawn and drawn.place == place else 0
    if place > 1 and order != before.order:
        order = 0
    cost = accounting.tree_cost(place, in_turns=bool(order))
    more = cost - int(before.tree_cost or 0) if place > 1 else cost
    entries = _added(entries, multiplier, 1, more)
    return after._replace(entries=entries, tree_cost=cost, order=np.uint32(order))


def without_noise(ledger: Ledger) -> Ledger:
    """Adds a round that was not private, after which ε is infinite."""
    return Ledger(np.int32(ledger.releases + 1), np.float32(0))


def _multiplier(states: Sequence[Noise]) -> float:
    return noise.together(state.settings.noise_multiplier for state in states)


def _added(entries: Any, multiplier: float, rate: float, count: int) -> np.ndarray:
    entries = np.array(entries, float)
    same = (entries[:, 0] == multiplier) & (entries[:, 1] == rate)
    if not same.any():
        return np.vstack([entries, [multiplier, rate, count]])
    entries[same.argmax(), 2] += count
    return entries
