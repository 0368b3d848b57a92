"""Fits a state from an earlier run, or an earlier release, to the process it meets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._aggregators import ledger, noise
from tff_xla.learning._aggregators.noise import Declared, Noise
from tff_xla.learning._algorithms.state import State
from tff_xla.learning._federated import PyTree, is_concrete, nodes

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
        state = _widened(state, first)
    wanted, found = noise.found_in(first.aggregator), nodes(state.aggregator, Noise)
    if wanted and not found:
        state = _with_noise(state, first)
        found = nodes(state.aggregator, Noise)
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


# The rest migrates states of the pickle formats 1 and 2, and the checkpoint format 1.


def as_in_format_1(state: State) -> State:
    """Returns a state with the structure that it had before it had a ledger."""

    def bare(node: Any) -> PyTree:
        if isinstance(node, Noise):
            return (node.place, node.tree) if node.settings.period else node.norm
        return node.own if isinstance(node, Declared) else node

    aggregator = jax.tree.map(bare, state.aggregator, is_leaf=_is_private)
    return state._replace(aggregator=aggregator, ledger=None, remainder=None)


def _with_noise(state: State, first: State) -> State:
    """Migrates a private state without a ledger, whose rounds' noise is not known."""

    def migrated(new: Any, old: PyTree) -> PyTree:
        if isinstance(new, Declared):
            return Declared(old, counted(new.noise))
        if not isinstance(new, Noise):
            return old
        if not (period := new.settings.period):
            return counted(new)._replace(norm=old)
        place = np.int32((old[0] - 1) % period + 1 if old[0] else 0)
        return counted(new)._replace(place=place, tree=old[1])

    def counted(new: Noise) -> Noise:
        return new._replace(releases=np.int32(state.round), salt=np.uint32(0))

    structure: Any = jax.tree.structure(as_in_format_1(first).aggregator)
    if structure != jax.tree.structure(state.aggregator) or (
        state.round and not structure.num_leaves
    ):
        raise ValueError(f"The state is not of this private aggregator. {_ANEW}")
    aggregator = jax.tree.map(
        migrated, first.aggregator, state.aggregator, is_leaf=_is_private
    )
    unknown = ledger.Ledger(np.int32(state.round), np.float32(np.nan))
    return state._replace(
        aggregator=aggregator, ledger=unknown if state.round else None
    )


def _widened(state: State, first: State) -> State:
    """Migrates a state whose optimizer had the narrow floats of the weights."""

    def cast(old: jax.Array, new: jax.Array) -> jax.Array:
        return old if old.dtype == new.dtype else old.astype(new.dtype)

    return state._replace(
        optimizer=jax.tree.map(cast, state.optimizer, first.optimizer),
        remainder=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), first.remainder),
    )


def _is_private(node: object) -> bool:
    return isinstance(node, Noise | Declared)
