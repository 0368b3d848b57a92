"""From arrays of examples to a `Population`."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._data import client_ids, random_datasets, row_labels

Split = dict[Any, np.ndarray]  # For each client's id, the rows that it holds.


def columns(data: Any) -> tuple[list[Any], Any]:
    """Flattens tuples and dicts of columns. A list is a column, as an array is."""
    return jax.tree.flatten(data, lambda node: isinstance(node, list))


def population(data: Any, clients: Any) -> tff_xla.Population:
    """Returns a population whose clients are sequences of single examples.

    Args:
        data: An array with a row for each example, or a tuple or a dict of those.
        clients: A column with the client's id for each example, or a mapping from
            each id to its rows, as the `split_` functions return. The ids of a column
            are sorted. Rows are positions, or index labels in a `pandas.Index`, so
            both `indices` and `groups` of a `groupby` will do.

    >>> population((np.zeros((3, 8)), [0, 1, 1]), ["bob", "ann", "bob"]).ids
    ('ann', 'bob')
    """
    given, tree = columns(data)
    parts = [part if isinstance(part, list) else np.asarray(part) for part in given]
    if random_datasets.any_random(random_datasets.within(data)):
        warnings.warn(
            "This data set is random, but a population reads it once, so every round "
            "has the same draws. Give `train` a data set for each client instead, or "
            "augment in the loss, with its `key`.",
            stacklevel=2,
        )
    beside = clients.values() if isinstance(clients, Mapping) else [clients]
    row_labels.warn_if_reordered([*given, *beside])
    lengths = [len(part) for part in parts]
    if not isinstance(clients, Mapping):
        owners = client_ids.listed(clients)
        lengths.append(len(owners))
        held: dict[Any, list[int]] = {c: [] for c in sorted(set(owners), key=_order)}
        for row, client in enumerate(owners):
            held[client].append(row)
        clients = {client: np.array(rows) for client, rows in held.items()}
    if len(set(lengths)) != 1:
        raise ValueError(
            f"Each column needs a row for each example, but they have {lengths}. Put "
            "several columns in a tuple or a dict; a list is one column."
        )
    examples = [tree.unflatten(row) for row in zip(*parts, strict=True)]
    split = row_labels.positions(clients, given, len(examples))
    return tff_xla.Population(
        {client: [examples[i] for i in rows] for client, rows in split.items()}
    )


def _order(client: Any) -> tuple[str, Any]:
    return type(client).__name__, client


def split_iid(num_examples: int, num_clients: int, *, seed: int = 0) -> Split:
    """Deals the examples out at random, in shares that differ by at most one."""
    rows = np.random.default_rng(seed).permutation(
        _checks.count("num_examples", num_examples)
    )
    shares = np.array_split(rows, _checks.count("num_clients", num_clients))
    return dict(enumerate(shares))


def split_dirichlet(
    labels: Any, num_clients: int, alpha: float, *, seed: int = 0
) -> Split:
    """Divides each class among the clients in proportions drawn from Dir(`alpha`).

    With a small `alpha` the clients differ in mix and size, and some may be empty.
    """
    rng, classes = np.random.default_rng(seed), _classes(labels)
    num_clients = _checks.count("num_clients", num_clients)
    alphas = np.full(num_clients, _checks.positive("alpha", alpha))
    owners = np.zeros(len(classes), int)
    for label in np.unique(classes):
        rows = np.flatnonzero(classes == label)
        owners[rows] = rng.choice(num_clients, len(rows), p=rng.dirichlet(alphas))
    ends = np.cumsum(np.bincount(owners, minlength=num_clients))
    return dict(enumerate(np.split(np.argsort(owners, kind="stable"), ends[:-1])))


def split_shards(
    labels: Any, num_clients: int, shards_per_client: int = 2, *, seed: int = 0
) -> Split:
    """Sorts by label, cuts into equal shards, and deals those out at random.

    This is the non-IID split of McMahan et al. (2017).
    """
    num_clients = _checks.count("num_clients", num_clients)
    count = num_clients * _checks.count("shards_per_client", shards_per_client)
    shards = np.array_split(np.argsort(_classes(labels), kind="stable"), count)
    hands = np.random.default_rng(seed).permutation(count).reshape(num_clients, -1)
    return {
        client: np.concatenate([shards[i] for i in hand])
        for client, hand in enumerate(hands)
    }


def _classes(labels: Any) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(
            f"Expected one label for each example, got the shape {labels.shape}. For "
            "one-hot labels, pass their `argmax`."
        )
    return np.unique(labels.ravel(), return_inverse=True)[1]
