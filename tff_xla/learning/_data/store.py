"""`ClientStore`, which keeps a state for each client between rounds."""

import copy
from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import PyTree


class ClientStore:
    """State that stays with each client from round to round, kept on the host.

    A client takes memory only once it has been updated. A store never changes, so the
    state of an earlier round stays valid; `updated` returns a new store.

    Args:
        initial: The state that every client starts with, a pytree of arrays.

    Examples:
        >>> store = learning.ClientStore({"visits": 0})
        >>> store = store.updated(["ann"], [{"visits": 1}])
        >>> [int(state["visits"]) for state in store[["bob", "ann"]]], store.ids
        ([0, 1], ('ann',))
    """

    # Users' pickles hold the names of these attributes.
    def __init__(self, initial: PyTree) -> None:
        leaves, self._tree = jax.tree.flatten(initial)
        self._initial = [_read_only(x, jnp.result_type(x)) for x in leaves]
        self._states: dict[Hashable, list[np.ndarray]] = {}

    @property
    def initial(self) -> PyTree:
        """The state of a client that has not been updated."""
        return jax.tree.unflatten(self._tree, self._initial)

    @property
    def ids(self) -> tuple[Hashable, ...]:
        """The clients that have been updated."""
        return tuple(self._states)

    def __repr__(self) -> str:
        return f"<ClientStore of {len(self._states)} clients>"

    def __getitem__(self, ids: Iterable[object]) -> list[PyTree]:
        """Returns the states of a list of ids, to pass as a value at the clients."""
        return [jax.tree.unflatten(self._tree, leaves) for leaves in self._find(ids)]

    def stacked(self, ids: Iterable[object]) -> PyTree:
        """Gathers the states of some clients into one pytree.

        Args:
            ids: The clients, in a list or an array.

        Returns:
            A pytree like `initial`, whose arrays have a first axis for the clients.
        """
        found = self._find(ids)
        stacks = [
            np.array([row[i] for row in found], x.dtype).reshape(len(found), *x.shape)
            for i, x in enumerate(self._initial)
        ]
        return jax.tree.unflatten(self._tree, stacks)

    def updated(self, ids: Iterable[object], states: Iterable[PyTree]) -> "ClientStore":
        """Gives some clients new states.

        Args:
            ids: The clients, each at most once.
            states: A state for each, with the structure and the shapes of `initial`.

        Returns:
            A new store, with copies of those states. This one stays as it is.
        """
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

    def _find(self, ids: Iterable[object]) -> list[list[np.ndarray]]:
        return [self._states.get(i, self._initial) for i in client_ids.listed(ids)]

    def _leaves(self, client: Hashable, state: PyTree) -> list[np.ndarray]:
        """Returns copies in the dtypes of `initial`. Only floats may be rounded."""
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


def _read_only(value: ArrayLike, dtype: np.dtype) -> np.ndarray:
    array = np.array(value, dtype)
    array.flags.writeable = False
    return array
