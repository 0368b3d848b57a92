"""Weights that stay with each client, and out of the aggregate."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from tff_xla.learning._federated import PyTree, path_of
from tff_xla.learning._models.weights import Weights

Path = tuple[str, ...]
Filter = Callable[[Path], bool]
# The local arrays of the parameters and of the model's state, by their joined paths.
Local = dict[str, dict[str, jax.Array]]

_FIELDS = {"params": "params", "model_state": "state"}


def _name(keys: tuple[Any, ...]) -> str:
    return "/".join(path_of(keys))


def chosen(weights: Weights, is_local: Filter) -> Local:
    """Returns the arrays for whose paths `is_local` is true, or raises if none."""
    leaves = {
        k: jax.tree.leaves_with_path(getattr(weights, f)) for k, f in _FIELDS.items()
    }
    local = {
        kind: {_name(keys): x for keys, x in found if is_local(path_of(keys))}
        for kind, found in leaves.items()
    }
    if not jax.tree.leaves(local):
        paths = [path_of(keys) for found in leaves.values() for keys, _ in found]
        raise ValueError(f"`local` is true for none of the paths, which are {paths}.")
    return local


def taken(weights: Weights, like: Local) -> Local:
    """Returns the arrays of `weights` that `like` names."""
    local: Local = {}
    for kind, field in _FIELDS.items():
        named = {
            _name(k): x for k, x in jax.tree.leaves_with_path(getattr(weights, field))
        }
        local[kind] = {name: named[name] for name in like[kind]}
    return local


def replaced(tree: PyTree, arrays: dict[str, Any]) -> PyTree:
    """Returns `tree` with other leaves at some paths."""
    if not arrays:
        return tree
    return jax.tree.map_with_path(lambda keys, x: arrays.get(_name(keys), x), tree)


def with_local(weights: Weights, local: Local) -> Weights:
    """Returns the weights as one client has them."""
    params = replaced(weights.params, local["params"])
    return Weights(
        params, replaced(weights.state, local["model_state"]), weights.frozen
    )


def without(tree: PyTree, names: dict[str, Any]) -> PyTree:
    """Returns `tree` with `None` for its local leaves."""
    return replaced(tree, dict.fromkeys(names))


def restored(tree: PyTree, rest: PyTree) -> PyTree:
    """Undoes `without`: returns `tree` with the leaves that `rest` has."""
    if len(jax.tree.leaves(tree)) == len(jax.tree.leaves(rest)):
        return rest
    return replaced(tree, {_name(k): x for k, x in jax.tree.leaves_with_path(rest)})


def stored(local: Local, state: PyTree) -> PyTree:
    """Returns what a client keeps: its state, and beside that any local weights."""
    return {"local": local, "state": state} if jax.tree.leaves(local) else state


def unstored(kept: PyTree) -> tuple[Local, PyTree]:
    """Undoes `stored`."""
    is_pair = type(kept) is dict and kept.keys() == {"local", "state"}
    if (
        is_pair
        and type(kept["local"]) is dict
        and kept["local"].keys() == _FIELDS.keys()
    ):
        return kept["local"], kept["state"]
    return {kind: {} for kind in _FIELDS}, kept


def refuse_other_types(ids: Sequence[Hashable], trained: Sequence[Hashable]) -> None:
    """Refuses an id such as `"3"` for `3`, which would get a new client's weights."""

    def text(client: Hashable) -> str:
        return client.decode(errors="replace") if type(client) is bytes else str(client)

    new, absent = set(ids) - set(trained), set(trained) - set(ids)
    texts = {text(client): client for client in absent} if new else {}
    if twins := [client for client in new if text(client) in texts]:
        raise ValueError(
            f"The client {twins[0]!r} has no weights or state of its own, but "
            f"{texts[text(twins[0])]!r} has. Give the ids one type."
        )
