"""Ways to assign the examples of a data set to clients, as papers do."""

import heapq

import numpy as np
from numpy.typing import ArrayLike

from tff_xla.data import _checks, _targets

Split = dict[int, np.ndarray]  # For each client's id, the rows that it holds.


def split_iid(
    num_examples: int,
    num_clients: int,
    *,
    seed: int = 0,
    alpha: float | None = None,
    min_size: int = 0,
) -> Split:
    """Assigns examples to clients at random, by default in equal shares.

    Args:
        num_examples: How many examples there are.
        num_clients: How many clients to make.
        seed: It decides which client gets which example.
        alpha: If given, the shares are drawn from a Dirichlet distribution with this
            concentration (Li et al., 2022). The smaller it is, the more they differ.
        min_size: The fewest examples that a client gets.

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    Examples:
        >>> [len(rows) for rows in learning.split_iid(10, num_clients=3).values()]
        [4, 3, 3]
    """
    rng = np.random.default_rng(seed)
    rows = rng.permutation(_checks.count("num_examples", num_examples))
    count = _checks.count("num_clients", num_clients)
    spare = _spare(len(rows), count, min_size)
    if alpha is None:
        return dict(enumerate(np.array_split(rows, count)))
    shares = rng.dirichlet(np.full(count, _checks.positive("alpha", alpha)))
    sizes = min_size + rng.multinomial(spare, shares)
    return dict(enumerate(np.split(rows, np.cumsum(sizes)[:-1])))


def split_dirichlet(
    labels: ArrayLike,
    num_clients: int,
    alpha: float,
    *,
    seed: int = 0,
    min_size: int = 0,
    balanced: bool = False,
) -> Split:
    """Assigns examples to clients so that they differ in size and in mix of classes.

    Each class is divided in proportions that are drawn from a Dirichlet distribution.

    Args:
        labels: The class of each example. For a continuous target, see `split_sorted`.
        num_clients: How many clients to make.
        alpha: The distribution's concentration; positive. With a large one the clients
            are alike. With a small one each has few classes, and some may be empty.
        seed: It decides the proportions, and which client gets which example.
        min_size: The fewest examples that a client gets. One that drew fewer takes
            some of one class at a time from whichever client is largest.
        balanced: Whether a client that has an equal share of all the examples gets
            none of the later classes, as in NIID-Bench (Li et al., 2022).

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    Examples:
        >>> labels = np.arange(100) % 10
        >>> split = learning.split_dirichlet(labels, num_clients=3, alpha=0.3)
        >>> list(split), sum(map(len, split.values()))
        ([0, 1, 2], 100)
    """
    _targets.require_classes(labels := _targets.column(labels))
    rng, classes = np.random.default_rng(seed), _targets.codes(labels)
    num_clients = _checks.count("num_clients", num_clients)
    alpha = _checks.positive("alpha", alpha)
    owners, sizes = np.zeros(len(classes), int), np.zeros(num_clients, int)
    most = len(classes) / num_clients if balanced else np.inf
    for rows in _targets.groups(classes, 0):
        takers = np.flatnonzero(sizes < most)
        shares = rng.dirichlet(np.full(len(takers), alpha))
        owners[rows] = rng.choice(takers, len(rows), p=shares)
        sizes += np.bincount(owners[rows], minlength=num_clients)
    _spare(len(owners), num_clients, min_size)
    held = _targets.groups(owners, num_clients)
    _top_up(held, classes, min_size, rng)
    return dict(enumerate(held))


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

    Examples:
        >>> labels = np.arange(60) % 6
        >>> split = learning.split_shards(labels, 3)
        >>> [len(set(labels[rows])) for rows in split.values()]
        [2, 2, 2]
    """
    num_clients = _checks.count("num_clients", num_clients)
    count = num_clients * _checks.count("shards_per_client", shards_per_client)
    shards = np.array_split(np.argsort(_targets.column(labels), kind="stable"), count)
    chosen = np.random.default_rng(seed).permutation(count).reshape(num_clients, -1)
    return dict(enumerate(np.concatenate([shards[i] for i in row]) for row in chosen))


def split_classes(
    labels: ArrayLike, num_clients: int, classes_per_client: int, *, seed: int = 0
) -> Split:
    """Assigns examples so that each client has just so many classes (Li et al., 2022).

    The classes are first dealt out in turn, so that each has a client and each client
    has one. A client draws its others at random. The examples of a class are divided
    equally among the clients that have it.

    Args:
        labels: The class of each example.
        num_clients: How many clients to make.
        classes_per_client: How many different classes each client gets.
        seed: It decides each client's classes, and its examples of them.

    Returns:
        For each client's id, from 0 on, the positions of its examples. Pass it to
        `population`.

    Examples:
        >>> labels = np.arange(60) % 6
        >>> split = learning.split_classes(labels, 4, classes_per_client=3)
        >>> [len(set(labels[rows])) for rows in split.values()]
        [3, 3, 3, 3]
    """
    _targets.require_classes(labels := _targets.column(labels))
    rng, by_class = (
        np.random.default_rng(seed),
        _targets.groups(_targets.codes(labels), 0),
    )
    clients, count = _checks.count("num_clients", num_clients), len(by_class)
    each = _checks.count("classes_per_client", classes_per_client)
    if not each <= count <= clients * each:
        raise ValueError(
            f"For {clients} clients to hold all {count} classes, `classes_per_client` "
            f"must be from {-(-count // clients)} to {count}, got {each}."
        )
    order, holders = rng.permutation(count), [list[int]() for _ in by_class]
    for client in range(clients):
        dealt = order[client % count :: clients]
        drawn = rng.choice(count, each, replace=False)
        for label in np.r_[dealt, drawn[~np.isin(drawn, dealt)]][:each]:
            holders[label].append(client)
    owners = np.zeros(len(labels), int)
    for rows, own in zip(by_class, holders, strict=True):
        if len(rows) < len(own):
            raise ValueError(
                f"The class {labels[rows[0]]} has {len(rows)} examples, too few for "
                f"the {len(own)} clients that drew it. Make fewer clients, or merge "
                "the rarest classes."
            )
        owners[rng.permutation(rows)] = np.resize(rng.permutation(own), len(rows))
    return dict(enumerate(_targets.groups(owners, clients)))


def split_sorted(
    values: ArrayLike, num_clients: int, *, similarity: float = 0.0, seed: int = 0
) -> Split:
    """Assigns each client a range of a continuous target, or a span of time.

    The examples are sorted by their values and cut into equal shares, from the first
    client's to the last's. Where a cut falls among equal values, chance decides.

    Args:
        values: A number, a time or a duration for each example.
        num_clients: How many clients to make.
        similarity: The share of the examples that is dealt out at random instead, from
            0 to 1 (Karimireddy et al., 2020). With 1 the clients are alike.
        seed: It decides which examples those are, and who gets them.

    Returns:
        For each client's id, from 0 on, the positions of its examples, in the order of
        their values. Pass it to `population`.

    Examples:
        >>> split = learning.split_sorted([0.7, 0.1, 2.5, 0.4], num_clients=2)
        >>> [rows.tolist() for rows in split.values()]
        [[1, 3], [0, 2]]
    """
    ranks, rng = _targets.ranks(values), np.random.default_rng(seed)
    count = _checks.count("num_clients", num_clients)
    if not 0 <= similarity <= 1:
        raise ValueError(f"`similarity` must be from 0 to 1, got {similarity!r}.")
    rows = rng.permutation(len(ranks))
    rows = rows[np.argsort(ranks[rows], kind="stable")]
    owners = np.arange(len(rows)) * count // max(len(rows), 1)
    mixed = rng.choice(len(rows), round(similarity * len(rows)), replace=False)
    owners[mixed] = rng.permutation(owners[mixed])
    return dict(enumerate(rows[x] for x in _targets.groups(owners, count)))


def _spare(examples: int, clients: int, min_size: int) -> int:
    """Returns the examples that are left once each client has its fewest."""
    if (spare := examples - clients * _checks.count("min_size", min_size, 0)) < 0:
        raise ValueError(
            f"{examples} examples cannot give {clients} clients {min_size} each."
        )
    return spare


def _top_up(
    held: list[np.ndarray], classes: np.ndarray, min_size: int, rng: np.random.Generator
) -> None:
    """Moves rows from the largest client to the smallest, until each has `min_size`."""
    short = sorted((len(x), i) for i, x in enumerate(held) if len(x) < min_size)
    long = sorted((-len(x), i) for i, x in enumerate(held) if len(x) > min_size)
    while short:
        (_, small), (_, large) = heapq.heappop(short), heapq.heappop(long)
        rows = held[large]
        alike = np.flatnonzero(classes[rows] == classes[rng.choice(rows)])
        count = min(min_size - len(held[small]), len(rows) - min_size)
        moved = rng.permutation(alike)[:count]
        held[small] = np.sort(np.r_[held[small], rows[moved]])
        held[large] = np.delete(rows, moved)
        if len(held[small]) < min_size:
            heapq.heappush(short, (len(held[small]), small))
        heapq.heappush(long, (-len(held[large]), large))
