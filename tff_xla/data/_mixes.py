"""The mix of classes at each client of a partition: to plot, and to match in a test."""

import collections
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tff_xla.data import _row_labels, _spellings, _targets

if TYPE_CHECKING:
    from matplotlib.figure import Figure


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
