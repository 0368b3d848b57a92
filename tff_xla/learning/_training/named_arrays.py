"""Turns a state into the named arrays of a checkpoint, and back."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tff_xla.learning._aggregators.ledger import Ledger
from tff_xla.learning._algorithms import State
from tff_xla.learning._data import ClientStore
from tff_xla.learning._federated import PyTree, T, is_key, map_nodes, nodes


class Flat(NamedTuple):
    """A state's arrays, and as JSON what differs in size from round to round."""

    arrays: list[tuple[str, np.ndarray]]
    stores: list[list[str]]  # The ids in each client store.
    ledgers: list[Any]  # That of each `State`.


def name_of(path: jax.tree_util.KeyPath) -> str:
    """Returns the name that a checkpoint has for the array at a path."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten(state: PyTree) -> Flat:
    """Lists the arrays with their names.

    A store gives its initial state, and then its clients' states stacked. The names of
    the stacks end in `*`, since their shapes may differ between two states of one run.
    """
    ledgers = [
        x.ledger and [np.asarray(field).tolist() for field in x.ledger[:-1]]
        for x in nodes(state, State)
    ]
    named, stores = [], []
    for path, leaf in jax.tree.leaves_with_path(_without_ledgers(state)):
        name = name_of(path)
        if isinstance(leaf, ClientStore):
            stores.append(list(map(ascii, leaf.ids)))
            for tree, end in (leaf.initial, ""), (leaf.stacked(leaf.ids), "*"):
                named += [(f"{name}/{n}{end}", x) for n, x in flatten(tree).arrays]
            continue
        array = np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)
        if array.dtype.kind in "OSUMm" or array.dtype.names:
            raise TypeError(f"A checkpoint holds only numbers, but {name} is {leaf!r}.")
        named.append((name, array))
    return Flat(named, stores, ledgers)


def unflatten(like: T, flat: Flat) -> T:
    """Undoes `flatten`. Each array gets the type and the devices it has in `like`."""
    arrays, ledgers = (x for _, x in flat.arrays), iter(flat.ledgers)

    def with_ledger(state: State) -> State:
        if not (fields := next(ledgers, None)):
            return state
        releases, weakest, entries, cost, order = fields
        own = Ledger(np.int32(releases), np.float32(weakest), tree_cost=cost)
        if entries is not None:
            own = own._replace(entries=np.array(entries))
        return state._replace(ledger=own._replace(order=order and np.uint32(order)))

    state = _filled(_without_ledgers(like), arrays, iter(flat.stores))
    return map_nodes(with_ledger, state, State)


def _without_ledgers(tree: T) -> T:
    return map_nodes(lambda state: state._replace(ledger=None), tree, State)


def _filled(like: T, arrays: Iterator[Any], ids: Iterator[list[str]]) -> T:
    def restored(leaf: PyTree) -> PyTree:
        if isinstance(leaf, ClientStore):
            held = list(map(ast.literal_eval, next(ids)))
            initial, stacks = _filled([leaf.initial] * 2, arrays, ids)
            rows = (jax.tree.map(lambda x, i=i: x[i], stacks) for i in range(len(held)))
            return ClientStore(initial).updated(held, rows)
        array = next(arrays)
        if _is_key(leaf):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        if isinstance(leaf, jax.Array):
            return jax.device_put(array, leaf.sharding if leaf.committed else None)
        return array.item() if type(leaf) in (bool, int, float) else array

    return jax.tree.map(restored, like)


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and is_key(leaf)
