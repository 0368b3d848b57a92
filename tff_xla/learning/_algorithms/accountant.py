"""Checks that a process's round is private, and writes each one into the ledger."""

from collections.abc import Hashable, Sequence

import jax
import numpy as np
from federated_language import Value

from tff_xla.learning._aggregators import leaks, ledger, noise
from tff_xla.learning._aggregators.noise import Noise
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._federated import apply

_KEEP_STATES = (
    "An aggregator that wraps a private one must keep that one's state in its own: "
    "call its `initialize`, and pass on what its `aggregate` returns. Each use in a "
    "round needs a state of its own."
)


def check_round(states: Sequence[Noise], found: leaks.Findings, beside: bool) -> None:
    """Refuses a round whose ε would not hold.

    Args:
        states: Those of its private aggregators.
        found: What its aggregator does.
        beside: Whether the clients send the server anything but updates and metrics.
    """
    if found.releases != len(states):
        raise ValueError(
            f"The aggregator adds noise {found.releases} times in a round, but its "
            f"state has those of {len(states)} private aggregators. {_KEEP_STATES}"
        )
    if not states:
        return
    if len({int(state.settings.period) for state in states}) > 1:
        raise ValueError(
            "The private aggregators need cohorts that are drawn in different ways. "
            "Use only `private_mean`, or only `private_ftrl` with the same sizes."
        )
    if beside:
        raise ValueError(
            "A private aggregator adds noise to the updates alone, so the model's "
            "state, control variates or `extra` would leak. Use an algorithm and a "
            "model without them, such as FedAvg with group norm for batch norm."
        )
    if found.leaks:
        raise ValueError(
            "The aggregator around the private one uses something of the clients "
            "without noise, as `adaptive_clip` does for its norm, so that would leak "
            "into the update or the state. Use the `quantile` of `private_mean`, or a "
            "second private aggregator. Compute a metric in a `federated_map` of its "
            "own."
        )


def check_reports(states: Sequence[Noise], stacks: bool, masks: bool) -> None:
    """Refuses a private round in which the server learns of single clients."""
    if states and stacks:
        raise ValueError(
            "A private aggregator adds noise to the sum of the updates alone, so what "
            "the server gets of each client would leak: `Report.each`, a client's own "
            "values in the `server_step`, or `with_client_metrics`. Leave that out, or "
            "use an aggregator without noise."
        )
    if states and masks:
        raise ValueError(
            "A private aggregator cannot average over the clients that trained each "
            "coordinate, since their number has no noise and would leak. Return "
            "`report._replace(mask=None)`, which counts the rest as an update of 0."
        )


def in_round(state: Value, states: Sequence[Noise]) -> Value:
    """Returns the state with the salts set, and this round counted in its ledger."""

    def begin_private_round(state: State) -> State:
        return state._replace(
            aggregator=noise.salted(state.aggregator, state.params),
            ledger=ledger.counted(state.ledger or ledger.EMPTY, states),
        )

    return apply(begin_private_round, state) if states else state


def recorded(before: State, after: State, ids: Sequence[Hashable]) -> State:
    """Returns `after`, with the round that led to it in its ledger."""
    if not (old := noise.found_in(before.aggregator)):
        return after._replace(
            ledger=before.ledger and ledger.without_noise(before.ledger)
        )
    new = noise.found_in(after.aggregator)
    if [(x.releases + 1, x.settings) for x in old] != [
        (x.releases, x.settings) for x in new
    ]:
        raise ValueError(
            f"The private aggregator's state does not show this round. {_KEEP_STATES}"
        )
    counts = jax.tree.map(np.asarray, after.ledger)
    return after._replace(
        aggregator=noise.replaced(after.aggregator, new),  # They are read again.
        ledger=ledger.charged(
            before.ledger or ledger.EMPTY, counts, new, ledger.hashed(ids)
        ),
    )
