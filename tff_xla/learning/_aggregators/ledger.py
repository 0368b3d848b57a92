"""`Ledger`, the record of what a run has released, from which alone its ε comes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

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
    """What the private rounds so far are charged. It is kept on the host."""

    # For each kind of Gaussian release: the multiplier, the rate of sampling, a count.
    entries: Any = np.zeros((0, 3))
    releases: Any = 0  # The aggregator's own count when this was last written.
    tree_cost: Any = 0  # How much has been charged for DP-FTRL's current tree,
    order: Any = np.uint32(0)  # and the `Draw.order` of all its rounds, or 0.
    drawn: Draw | None = None


def hashed(ids: Iterable[Hashable]) -> np.uint32:
    """Returns the `Draw.cohort` of some ids. It is never stored, so `hash` will do."""
    return np.uint32(hash(tuple(ids)) % 2**32)


def caught_up(ledger: Ledger | None, states: Sequence[Noise]) -> Ledger:
    """Charges the releases that the aggregator has counted and the ledger has not.

    They come from calls of `process.round` itself, whose cohorts are not known.
    """
    ledger, releases = ledger or Ledger(), int(states[0].releases)
    if (missed := releases - int(ledger.releases)) <= 0:
        return ledger._replace(releases=releases)
    # They may have completed nodes of a tree that the ledger has not yet paid for.
    missed += int(states[0].settings.period) if ledger.tree_cost else 0
    weakest = noise.together(state.weakest for state in states)
    entries = _added(ledger.entries, weakest, 1, missed)
    return Ledger(entries, releases, drawn=ledger.drawn)


def charged(ledger: Ledger, states: Sequence[Noise], cohort: np.uint32) -> Ledger:
    """Adds the round that has left the aggregator in these `states`."""
    multiplier = noise.together(state.settings.noise_multiplier for state in states)
    releases, place = int(states[0].releases), int(states[0].place)
    drawn = ledger.drawn if ledger.drawn and ledger.drawn.cohort == cohort else None
    if not states[0].settings.period:
        rate = float(drawn.rate) if drawn else 1
        return Ledger(_added(ledger.entries, multiplier, rate, 1), releases)
    order = drawn.order if drawn and drawn.place == place else 0
    if place > 1 and order != ledger.order:
        order = 0
    cost = accounting.tree_cost(place, in_turns=bool(order))
    more = cost - int(ledger.tree_cost) if place > 1 else cost
    entries = _added(ledger.entries, multiplier, 1, more)
    return Ledger(entries, releases, cost, np.uint32(order))


def _added(entries: Any, multiplier: float, rate: float, count: int) -> np.ndarray:
    entries = np.array(entries, float)
    same = (entries[:, 0] == multiplier) & (entries[:, 1] == rate)
    if not same.any():
        return np.vstack([entries, [multiplier, rate, count]])
    entries[same.argmax(), 2] += count
    return entries
