"""`ClientStore`, which keeps a state for each client between rounds."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning import _checks
from tff_xla.learning._data import client_ids, persistent_maps
from tff_xla.learning._federated import PyTree


class _Pending(NamedTuple):
    """A store's last update, while it is on the devices."""

    ids: list[Hashable]
    rows: list[list[np.ndarray]]  # Its clients' lists of leaves, which are still empty.
    columns: list[Any]  # A value at the clients for each leaf.


class ClientStore:
    """State that stays with each client from round to round.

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

    _pending: _Pending | None = None

    def __init__(self, initial: PyTree) -> None:
        leaves, self._tree = jax.tree.flatten(initial)
        self._initial = [_read_only(np.array(x, jnp.result_type(x))) for x in leaves]
        # For each id, its place in the order of first updates, and its leaves.
        self._entries: persistent_maps.Node = {}
        self._count = 0

    def __getstate__(self) -> dict[str, Any]:
        # The states go in a dict, since `_entries` depends on this process's hashes.
        states = dict(zip(self.ids, self._find(self.ids), strict=True))
        stored = {"_tree": self._tree, "_initial": self._initial, "_states": states}
        return stored | {"format": _checks.PICKLE_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _checks.pickle_format(state.get("format", 0))
        self._tree, self._initial = state["_tree"], state["_initial"]
        entries = {i: (n, x) for n, (i, x) in enumerate(state["_states"].items())}
        self._entries, self._count = persistent_maps.updated({}, entries), len(entries)

    @property
    def initial(self) -> PyTree:
        """The state of a client that has not been updated."""
        return jax.tree.unflatten(self._tree, self._initial)

    @property
    def ids(self) -> tuple[Hashable, ...]:
        """The clients that have been updated."""
        ids: list[Hashable] = [None] * self._count
        for client, (place, _) in persistent_maps.items(self._entries):
            ids[place] = client
        return tuple(ids)

    def __repr__(self) -> str:
        return f"<ClientStore of {self._count} clients>"

    def __getitem__(self, ids: Iterable[object]) -> list[PyTree]:
        """Returns the states of a list of ids, to pass as a value at the clients."""
        found = (map(_read_only, leaves) for leaves in self._find(ids))
        return [jax.tree.unflatten(self._tree, leaves) for leaves in found]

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

    def _on_devices(self, ids: Iterable[object]) -> PyTree:
        """As `stacked`, but on the devices, which still have the last cohort's."""
        clients, pending = client_ids.listed(ids), self._pending
        if pending and clients and pending.ids == clients:
            return jax.tree.unflatten(self._tree, pending.columns)
        return jax.device_put(self.stacked(clients))

    def updated(self, ids: Iterable[object], states: Iterable[PyTree]) -> "ClientStore":
        """Gives some clients new states.

        Args:
            ids: The clients, each at most once.
            states: A state for each, with the structure and the shapes of `initial`.

        Returns:
            A new store, with copies of those states. This one stays as it is.
        """
        store = self._updated_later(ids, states)
        store._fetch()
        return store

    def _updated_later(self, ids: Iterable[object], states: Any) -> "ClientStore":
        """As `updated`, but a call's result is not waited for until it is needed."""
        clients, columns = client_ids.listed(ids), self._columns(states)
        states = states if columns else list(states)
        if not len(states) == len(clients) == len(set(clients)):
            raise ValueError(
                f"Expected one state for each client, got {len(states)} for "
                f"{len(clients)} ids, of which {len(set(clients))} differ."
            )
        if (pending := self._pending) and pending.ids != clients:
            self._fetch()  # Otherwise the new store has none of those rows.
        entries, count = {}, self._count
        found = persistent_maps.values(self._entries, clients)
        for i, (client, known) in enumerate(zip(clients, found, strict=True)):
            leaves = [] if columns else self._leaves(client, states[i])
            entries[client] = known[0] if known else count, leaves
            count += not known
        store = object.__new__(type(self))
        store._tree, store._initial, store._count = self._tree, self._initial, count
        store._entries = persistent_maps.updated(self._entries, entries)
        if columns:
            rows = [leaves for _, leaves in entries.values()]
            store._pending = _Pending(clients, rows, columns)
        if jax.process_count() > 1:  # All hosts must read a result at the same point.
            store._fetch()
        return store

    def _columns(self, states: Any) -> list[Any]:
        """Splits a call's result by leaf, if it has exactly the types of `initial`."""
        if not hasattr(states, "_unzipped"):
            return []
        columns, tree = jax.tree.flatten(states._unzipped())
        types = [fl.TensorType(x.dtype, x.shape) for x in self._initial]
        found = [getattr(x, "_type_spec", None) for x in columns]
        return columns if (tree, found) == (self._tree, types) else []

    def _fetch(self) -> None:
        """Completes the last update. It may run twice, as after Ctrl-C."""
        if pending := self._pending:
            _, rows, columns = pending
            states = zip(*[x._arrays() for x in columns], strict=True)
            for row, leaves in zip(rows, states, strict=True):
                row[:] = leaves
            self._pending = None

    def _find(self, ids: Iterable[object]) -> list[list[np.ndarray]]:
        found = persistent_maps.values(self._entries, client_ids.listed(ids))
        self._fetch()
        return [entry[1] if entry else self._initial for entry in found]

    def _leaves(self, client: Hashable, state: PyTree) -> list[np.ndarray]:
        """Returns copies in the dtypes of `initial`. Only floats may be rounded."""
        given = map(np.asarray, self._tree.flatten_up_to(state))  # type: ignore[attr-defined]
        leaves = []
        for new, old in zip(given, self._initial, strict=True):
            leaves.append(np.array(new, old.dtype))
            exact = jnp.issubdtype(old.dtype, jnp.inexact) or np.all(leaves[-1] == new)
            if new.shape != old.shape or not exact:
                raise ValueError(
                    f"The state of the client {client!r} has {new.dtype}{[*new.shape]} "
                    f"where the initial state has {old.dtype}{[*old.shape]}."
                )
        return leaves


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
