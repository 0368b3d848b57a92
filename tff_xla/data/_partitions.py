"""Ways to assign the examples of a data set to clients, as papers do."""

import collections
import heapq
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tff_xla.data import _checks, _row_labels, _spellings, _targets

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
) -> Split:
    """Assigns examples to clients so that they differ in size and in mix of classes.

    Each class is divided in proportions that are drawn from a Dirichlet distribution.

    Args:
        labels: The class of each example. Bin a continuous target first.
        num_clients: How many clients to make.
        alpha: The distribution's concentration; positive. With a large one the clients
            are alike. With a small one each has few classes, and some may be empty.
        seed: It decides the proportions, and which client gets which example.
        min_size: The fewest examples that a client gets. One that drew fewer takes
            some of one class at a time from whichever client is largest.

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
    alphas = np.full(num_clients, _checks.positive("alpha", alpha))
    owners = np.zeros(len(classes), int)
    for rows in _targets.groups(classes, 0):
        owners[rows] = rng.choice(num_clients, len(rows), p=rng.dirichlet(alphas))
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


def split_like(
    split: Mapping[Any, ArrayLike],
    labels: ArrayLike,
    test_labels: ArrayLike,
    *,
    seed: int = 0,
) -> dict[Hashable, np.ndarray]:
    """Assigns test examples so that each client has the mix of classes it trains on.

    Args:
        split: The rows of each client's training examples, as for `population`.
        labels: The class of each training example.
        test_labels: The class of each test example. Those of a class that no client
            has are left out.
        seed: It decides which client gets which example.

    Returns:
        For the same ids, the positions of their test examples.

    Examples:
        >>> split = {"ann": [0, 1], "bob": [2, 3]}
        >>> test = learning.split_like(split, [0, 0, 0, 1], [0, 0, 0, 1, 1])
        >>> [len(rows) for rows in test.values()]
        [2, 3]
    """
    split = _row_labels.positions(split, [labels], np.size(labels))
    _targets.require_classes(labels := _targets.column(labels))
    test_labels = _targets.column(test_labels, "test_labels")
    _require_same_classes(labels, test_labels)
    rng, count = np.random.default_rng(seed), len(labels)
    classes = _targets.codes(np.concatenate([labels, test_labels]))
    counts = _counts(split, classes[:count], classes.max() + 1)
    by_class = _targets.groups(classes[count:], counts.shape[1])
    owners = np.full(len(test_labels), -1)
    for label in np.flatnonzero(counts.sum(0)):
        rows = rng.permutation(by_class[label])
        # Evenly spaced places give each client its share, to within one example.
        places = (
            (np.arange(len(rows)) + rng.random())
            * counts[:, label].sum()
            / max(len(rows), 1)
        )
        owners[rows] = np.searchsorted(np.cumsum(counts[:, label]), places, "right")
    _, *held = _targets.groups(owners + 1, len(split) + 1)
    return dict(zip(split, held, strict=True))


def plot_split(split: Mapping[Any, ArrayLike], labels: ArrayLike) -> "Figure":
    """Plots how many examples of each class each client has.

    Args:
        split: The rows of each client's examples, as for `population`.
        labels: The class of each example.

    Returns:
        A Matplotlib figure with a column for each client, and a row for each class.

    Examples:
        >>> split = {"ann": [0, 1], "bob": [2]}
        >>> figure = learning.plot_split(split, ["cat", "cat", "dog"])
        >>> figure.axes[0].images[0].get_array().tolist()
        [[2, 0], [0, 1]]
    """
    from matplotlib import pyplot

    split = _row_labels.positions(split, [labels], np.size(labels))
    names = np.unique(labels := _targets.column(labels))
    counts = _counts(split, _targets.codes(labels), len(names)).T
    figure, axes = pyplot.subplots(figsize=(8, 3.5), layout="tight")
    image = axes.imshow(counts, "Blues", aspect="auto", interpolation="nearest", vmin=0)
    figure.colorbar(image, label="examples")
    for axis, title, ticks in (
        (axes.xaxis, "client", list(split)),
        (axes.yaxis, "class", names),
    ):
        step = -(-len(ticks) // 20)
        axis.set_ticks(
            range(0, len(ticks), step), map(str, ticks[::step]), parse_math=False
        )
        axis.set_label_text(title)
    return figure


def _counts(split: Mapping[Any, Any], classes: np.ndarray, count: int) -> np.ndarray:
    """Returns the examples of each client, by class."""
    return np.array([np.bincount(classes[x], minlength=count) for x in split.values()])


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


def _require_same_classes(labels: np.ndarray, test_labels: np.ndarray) -> None:
    """Refuses test labels that would be left out for being written another way."""
    known = dict.fromkeys(np.unique(labels).tolist(), len(test_labels) + 1)
    given = test_labels.tolist()
    new = collections.Counter(label for label in given if label not in known)
    are_text = labels.dtype.kind == test_labels.dtype.kind == "U"
    if are_text and (fault := _spellings.misspelt(known | new)):
        label, cause = fault.text, f"{fault.cause}."
    elif 2 * new.total() > len(given):
        label = next(iter(new))
        cause = (
            "Like most of them, it is not among the training labels, such as "
            f"{next(iter(known), None)!r}. Give both the same classes."
        )
    else:
        return
    raise ValueError(
        f"`test_labels` has {label!r} in row {given.index(label)}, counting from 0. "
        f"{cause}"
    )
