"""Reads the weights that an `Evaluation` is given, in whichever form."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._federated import PyTree, is_key
from tff_xla.learning._models import local_weights
from tff_xla.learning._models.model import Model

_FIRST_STATISTICS = (
    "These weights would be measured with the model's first state, such as batch "
    "norm's statistics. Pass the whole `State` of their training, or a `Model` such as "
    "the one that `load_weights` returns. A client's step of your own has to report "
    "its new `model_state`, as `client.train` does."
)


class Measured(NamedTuple):
    """The fields of a `State` that an evaluation reads."""

    round: jax.Array
    seed: jax.Array
    params: PyTree
    model_state: PyTree
    shared: PyTree = None
    clients: Any = None


class Reader:
    """Takes a state, a model or plain weights."""

    def __init__(self, model: Model, personalizes: bool) -> None:
        self._model, self._personalizes = model, personalizes

    def __call__(self, given: PyTree) -> Measured:
        if isinstance(given, Measured):
            return given
        if isinstance(given, Model):
            return self._first(given.params, given.state)
        if hasattr(given, "params") and hasattr(given, "model_state"):
            state = Measured._make(getattr(given, x, None) for x in Measured._fields)
            if self._statistics and self._has_first_statistics(state):
                raise ValueError(_FIRST_STATISTICS)
            return state
        state = self._first(given, self._model.state)
        pairs = zip(*map(jax.tree.leaves, (given, self._model.params)), strict=True)
        if any(x is not first for x, first in pairs) and self._statistics:
            raise ValueError(_FIRST_STATISTICS)
        return state

    def _first(self, params: PyTree, model_state: PyTree) -> Measured:
        params = _checks.conformed("the weights", params, self._model.params)
        return Measured(jnp.int32(0), jnp.uint32(0), params, model_state)

    @functools.cached_property
    def _statistics(self) -> list[int]:
        leaves = jax.tree.leaves(self._model.state)
        return [i for i in self._model._statistics() if not is_key(leaves[i])]

    def _has_first_statistics(self, state: Measured) -> bool:
        local = local_weights.unstored(state.clients and state.clients.initial)[0]
        if self._personalizes or local["model_state"]:  # Clients have their own.
            return False
        own, first = map(jax.tree.leaves, (state.model_state, self._model.state))
        return all(_equal(own[i], first[i]) for i in self._statistics) and not _equal(
            state.params, self._model.params
        )


def _equal(a: PyTree, b: PyTree) -> bool:
    """Tells whether two pytrees are known to hold the same numbers."""
    return all(
        x is y or (not isinstance(x, jax.core.Tracer) and np.array_equal(x, y))
        for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=False)
    )
