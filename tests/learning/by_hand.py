"""ε from `dp_accounting`, for releases that a test lists itself."""

import collections
import functools

import dp_accounting
from dp_accounting import rdp

DELTA = 1e-5


def sampled(multiplier, rate=1.0):
    event = dp_accounting.GaussianDpEvent(multiplier)
    return dp_accounting.PoissonSampledDpEvent(rate, event)


def tree(multiplier, rounds):
    """One pass of DP-FTRL, in which a client takes part at most once."""
    return dp_accounting.SingleEpochTreeAggregationDpEvent(multiplier, rounds)


def tree_of_regulars(multiplier, rounds):
    """One in which a client is in every round: a node of size s has sensitivity s."""
    sizes = [2**k for k in range(rounds.bit_length()) for _ in range(rounds // 2**k)]
    return dp_accounting.GaussianDpEvent(multiplier / sum(s * s for s in sizes) ** 0.5)


@functools.cache
def _accountant(event):
    is_tree = isinstance(event, dp_accounting.SingleEpochTreeAggregationDpEvent)
    relation = "REPLACE_SPECIAL" if is_tree else "ADD_OR_REMOVE_ONE"
    kind = dp_accounting.NeighboringRelation[relation]
    return rdp.RdpAccountant(neighboring_relation=kind).compose(event)


def epsilon(events, delta=DELTA):
    counts = collections.Counter(events)
    total = sum(count * _accountant(event).rdp for event, count in counts.items())
    return rdp.compute_epsilon(_accountant(events[0]).orders, total, delta)[0]
