"""An old `State` had no `ledger` and no `remainder`. `first` is the process's own."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._aggregators import ledger
from tff_xla.learning._aggregators.noise import Declared, Noise
from tff_xla.learning._federated import PyTree

if TYPE_CHECKING:
    from tff_xla.learning._algorithms.state import State


def as_in_format_1(state: "State") -> "State":
    """Returns a state with the structure that it had before it had a ledger."""

    def bare(node: Any) -> PyTree:
        if isinstance(node, Noise):
            return (node.place, node.tree) if node.settings.period else node.norm
        return node.own if isinstance(node, Declared) else node

    aggregator = jax.tree.map(bare, state.aggregator, is_leaf=_is_private)
    return state._replace(aggregator=aggregator, ledger=None, remainder=None)


def with_noise(state: "State", first: "State") -> "State | None":
    """Migrates a private state without a ledger; `None` if it is not like `first`."""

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
        return None
    aggregator = jax.tree.map(
        migrated, first.aggregator, state.aggregator, is_leaf=_is_private
    )
    # NaN says that the noise of its rounds is not known.
    unknown = ledger.Ledger(np.int32(state.round), np.float32(np.nan))
    return state._replace(
        aggregator=aggregator, ledger=unknown if state.round else None
    )


def widened(state: "State", first: "State") -> "State":
    """Migrates a state whose optimizer had the narrow floats of the weights."""

    def cast(old: jax.Array, new: jax.Array) -> jax.Array:
        return old if old.dtype == new.dtype else old.astype(new.dtype)

    return state._replace(
        optimizer=jax.tree.map(cast, state.optimizer, first.optimizer),
        remainder=jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), first.remainder),
    )


def _is_private(node: object) -> bool:
    return isinstance(node, Noise | Declared)
