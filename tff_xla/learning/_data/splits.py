"""From arrays of examples to a `Population`."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._data import client_ids, random_datasets
from tff_xla.learning._federated import PyTree

Split = dict[int, np.ndarray]  # For each client's id, the rows that it holds.


def columns(data: PyTree) -> tuple[list[Any], jax.tree_util.PyTreeDef]:
    """Flattens tuples and dicts of columns. A list is a column, as an array is."""
    return jax.tree.flatten(data, lambda node: isinstance(node, list))


def population(data: PyTree, clients: Iterable[object]) -> tff_xla.Population:
    """Divides a data set among clients.

    Args:
        data: An array with a row for each example, or a tuple or a dict of those.
        clients: A column with the client's id for each example, or a mapping from
            each id to its rows, as the `split_` functions return. The ids of a column
            are sorted. Rows are positions, or index labels in a `pandas.Index`, so
            both `indices` and `groups` of a `groupby` will do.

    Returns:
        A `tff_xla.Population` in which each client is a sequence of single examples.

    >>> data = np.zeros((3, 8)), [0, 1, 1]
    >>> learning.population(data, ["bob", "ann", "bob"]).ids
    ('ann', 'bob')
    >>> learning.population(data, learning.split_iid(3, num_clients=2)).ids
    (0, 1)
    """
    from tff_xla.learning._data import row_labels

    given, tree = columns(data)
    parts = [part if isinstance(part, list) else np.asarray(part) for part in given]
    if random_datasets.any_random(random_datasets.datasets_in(data)):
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
        ids = sorted(set(owners), key=lambda client: (type(client).__name__, client))
        held: dict[Hashable, list[int]] = {client: [] for client in ids}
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


def split_iid(num_examples: int, num_clients: int, *, seed: int = 0) -> Split:
    """Assigns examples to clients at random, in shares that differ by at most one.

    Args:
        num_examples: How many examples there are.
        num_clients: How many clients to make.
        seed: It decides which client gets which example.

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    >>> [len(rows) for rows in learning.split_iid(10, num_clients=3).values()]
    [4, 3, 3]
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(_checks.count("num_examples", num_examples))
    shares = np.array_split(rows, _checks.count("num_clients", num_clients))
    return dict(enumerate(shares))


def split_dirichlet(
    labels: ArrayLike, num_clients: int, alpha: float, *, seed: int = 0
) -> Split:
    """Assigns examples to clients so that they differ in size and in mix of classes.

    Each class is divided in proportions that are drawn from a Dirichlet distribution.

    Args:
        labels: The class of each example.
        num_clients: How many clients to make.
        alpha: The distribution's concentration; positive. With a large one the clients
            are alike. With a small one each has few classes, and some may be empty.
        seed: It decides the proportions, and which client gets which example.

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    >>> split = learning.split_dirichlet(np.arange(100) % 10, num_clients=3, alpha=0.3)
    >>> list(split), sum(map(len, split.values()))
    ([0, 1, 2], 100)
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
    labels: ArrayLike, num_clients: int, shards_per_client: int = 2, *, seed: int = 0
) -> Split:
    """Assigns examples to clients so that each has few classes (McMahan et al., 2017).

    The examples are sorted by label and cut into equal shards, of which each client
    gets some at random.

    Args:
        labels: The class of each example.
        num_clients: How many clients to make.
        shards_per_client: How many shards each client gets.
        seed: It decides which client gets which shard.

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    >>> labels = np.arange(60) % 6
    >>> [len(set(labels[rows])) for rows in learning.split_shards(labels, 3).values()]
    [2, 2, 2]
    """
    num_clients = _checks.count("num_clients", num_clients)
    count = num_clients * _checks.count("shards_per_client", shards_per_client)
    shards = np.array_split(np.argsort(_classes(labels), kind="stable"), count)
    chosen = np.random.default_rng(seed).permutation(count).reshape(num_clients, -1)
    return dict(enumerate(np.concatenate([shards[i] for i in row]) for row in chosen))


def _classes(labels: ArrayLike) -> np.ndarray:
    """Numbers the labels from 0 on, whatever their type."""
    labels = np.asarray(labels)
    if labels.ndim == 0 or labels.size != len(labels):
        raise ValueError(
            f"Expected one label for each example, got the shape {labels.shape}. For "
            "one-hot labels, pass their `argmax`."
        )
    return np.unique(labels.ravel(), return_inverse=True)[1]
