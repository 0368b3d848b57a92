"""Fits a state from an earlier run to the process that it meets."""

import jax
import numpy as np

from tff_xla.learning._aggregators import ledger, noise
from tff_xla.learning._aggregators.noise import Noise
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._federated import is_concrete, nodes
from tff_xla.learning._old_formats import states as old_states

_ANEW = (
    "To start from its weights, use "
    "`process.initialize()._replace(params=state.params, "
    "model_state=state.model_state, ledger=state.ledger)`."
)


_salted = jax.jit(noise.salted)


def fitted(state: State, first: State) -> State:
    """Returns `state` for the process whose first state is `first`.

    Of `first`, only the states of private aggregators need values.
    """
    if (state.clients is None) != (first.clients is None):
        raise ValueError(
            "The state is of another algorithm: only one of the two keeps something at "
            f"the clients. {_ANEW}"
        )
    if state.remainder is None and first.remainder is not None:
        state = old_states.widened(state, first)
    wanted, found = noise.found_in(first.aggregator), nodes(state.aggregator, Noise)
    if wanted and not found:
        if not (migrated := old_states.with_noise(state, first)):
            raise ValueError(f"The state is not of this private aggregator. {_ANEW}")
        state, found = migrated, nodes(migrated.aggregator, Noise)
    if len(found) != len(wanted):
        raise ValueError(
            f"The state has {len(found)} private aggregators, and the process has "
            f"{len(wanted)}. {_ANEW}"
        )
    if not found or not is_concrete((found, state.ledger)):
        return state
    own = state.ledger or ledger.EMPTY
    if not found[0].releases and is_concrete(state.params):
        found = _salted(found, state.params)
        # A ledger that was taken along from an earlier stage keeps its count.
        found = [x._replace(releases=np.int32(own.releases)) for x in found]
    if found[0].releases > own.releases:
        raise ValueError(
            f"The state's aggregator has added noise {found[0].releases} times, but "
            f"its ledger has {own.releases} rounds. Keep the `ledger` that a round "
            "returns."
        )
    pairs = zip(noise.found_in(found), wanted, strict=True)
    states = [_with_settings(old, new) for old, new in pairs]
    return state._replace(
        aggregator=noise.replaced(state.aggregator, states), ledger=own
    )


def _with_settings(state: Noise, first: Noise) -> Noise:
    if state.settings == first.settings:
        return state
    keeps_norm = state.settings.clip_norm == first.settings.clip_norm
    # The nodes of a tree cancel only if all have one scale, so a new tree begins.
    return state._replace(
        settings=first.settings,
        norm=state.norm if keeps_norm else first.norm,
        place=first.place,
    )
