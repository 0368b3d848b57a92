"""Reads the weights that go back into a user's module."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.learning import _checks
from tff_xla.learning._models import local_weights
from tff_xla.learning._models.weights import Weights


def read(first: Weights, state: Any, client: Hashable) -> Weights:
    """Returns those of a `State` or of one of its clients, in the form of `first`."""
    if state is None:
        params, model_state = first.params, first.state
    elif hasattr(state, "params") and hasattr(state, "model_state"):
        params, model_state = state.params, state.model_state
    elif jax.tree.leaves(first.state):
        raise TypeError(
            "The model has state, such as batch norm's statistics, so its weights are "
            "not enough. Pass the whole `State` of their training."
        )
    else:
        params, model_state = state, first.state
    try:
        params = _checks.conformed("the weights", params, first.params)
        model_state = _checks.conformed("the model's state", model_state, first.state)
    except ValueError as error:
        raise ValueError(f"The state is not one of this model. {error}") from None
    weights = Weights(params, model_state, first.frozen)
    local = _local(getattr(state, "clients", None), client)
    return jax.tree.map(_off_the_mesh, local_weights.with_local(weights, local))


def _local(store: Any, client: Hashable) -> local_weights.Local:
    local = local_weights.unstored(store and store.initial)[0]
    names = [name for kind in local.values() for name in kind]
    if client is None:
        if names:
            raise ValueError(
                f"Each client has `local` weights of its own, such as {names[0]!r}. "
                "Say whose you want with `client=`."
            )
        return local
    if not names:
        raise ValueError(
            "The state has no `local` weights, so leave out `client`. For weights that "
            "an algorithm keeps in a client's state, pass `state._replace(params=...)`."
        )
    local_weights.refuse_other_types([client], store.ids)
    return local_weights.unstored(store[[client]][0])[0]


def _off_the_mesh(x: Any) -> jax.Array:
    """A result's type names the mesh, which the user's own code does not expect."""
    is_sharded = isinstance(x, jax.Array) and not x.is_fully_replicated
    return x if is_sharded else jnp.asarray(jax.device_get(x))
