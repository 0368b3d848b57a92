"""`ClientStore`."""

import copy
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._data import client_ids


class ClientStore:
    """State that stays with each client from round to round, kept on the host.

    Every client starts with `initial`, a pytree of arrays, and takes memory only once
    it has been updated. A store never changes, so an earlier state stays valid.

    >>> store = ClientStore({"visits": 0}).updated(["ann"], [{"visits": 1}])
    >>> [int(state["visits"]) for state in store[["bob", "ann"]]], store.ids
    ([0, 1], ('ann',))
    """

    def __init__(self, initial: Any) -> None:
        leaves, self._tree = jax.tree.flatten(initial)
        self._initial = [_read_only(x, jnp.result_type(x)) for x in leaves]
        self._states: dict[Any, list[np.ndarray]] = {}

    @property
    def initial(self) -> Any:
        """The state of a client that has not been updated."""
        return jax.tree.unflatten(self._tree, self._initial)

    @property
    def ids(self) -> tuple[Any, ...]:
        """The clients that have been updated."""
        return tuple(self._states)

    def __repr__(self) -> str:
        return f"<ClientStore of {len(self._states)} clients>"

    def __getitem__(self, ids: Iterable[Any]) -> list[Any]:
        """Returns the states of a list of ids, to pass as a value at the clients."""
        found = (
            self._states.get(client, self._initial) for client in client_ids.listed(ids)
        )
        return [jax.tree.unflatten(self._tree, leaves) for leaves in found]

    def stacked(self, ids: Iterable[Any]) -> Any:
        """Returns the same as one pytree, whose arrays have a leading client axis."""
        found = [
            self._states.get(client, self._initial) for client in client_ids.listed(ids)
        ]
        stacks = [
            np.array([leaves[i] for leaves in found], x.dtype).reshape(
                len(found), *x.shape
            )
            for i, x in enumerate(self._initial)
        ]
        return jax.tree.unflatten(self._tree, stacks)

    def updated(self, ids: Iterable[Any], states: Iterable[Any]) -> "ClientStore":
        """Returns a store in which each of `ids` has its member of `states`."""
        ids, states = client_ids.listed(ids), list(states)
        if not len(states) == len(ids) == len(set(ids)):
            raise ValueError(
                f"Expected one state for each client, got {len(states)} for "
                f"{len(ids)} ids, of which {len(set(ids))} differ."
            )
        store = copy.copy(self)
        store._states = self._states | {
            client: self._leaves(client, state)
            for client, state in zip(ids, states, strict=True)
        }
        return store

    def _leaves(self, client: Any, state: Any) -> list[np.ndarray]:
        given = map(np.asarray, self._tree.flatten_up_to(state))  # type: ignore[attr-defined]
        leaves = []
        for new, old in zip(given, self._initial, strict=True):
            leaves.append(_read_only(new, old.dtype))
            exact = jnp.issubdtype(old.dtype, jnp.inexact) or np.all(leaves[-1] == new)
            if new.shape != old.shape or not exact:
                raise ValueError(
                    f"The state of the client {client!r} has {new.dtype}{[*new.shape]} "
                    f"where the initial state has {old.dtype}{[*old.shape]}."
                )
        return leaves


def _read_only(value: Any, dtype: Any) -> np.ndarray:
    array = np.array(value, dtype)
    array.flags.writeable = False
    return array
