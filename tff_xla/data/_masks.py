"""Sequences of differing lengths, as one array and a mask."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tff_xla._src.values.structures import foreign


class Masked(NamedTuple):
    """An array, and a mask that is true where it is not padding.

    A column of differing lengths reaches a loss in this form. A loss can return one
    too, and is then a mean over the places where the mask is true, such as tokens.

    Attributes:
        values: The array. Its padding is zeros.
        mask: Booleans, with the shape of its first axes.

    Examples:
        >>> tokens = data.pad([[5, 6, 7], [8]])
        >>> def loss(w, batch):
        ...     return data.Masked(w * batch.values, batch.mask)
        >>> clients = learning.population(tokens, ["ann", "ann"])
        >>> evaluation = learning.Evaluation(learning.Model(loss, 1.0, tokens))
        >>> float(evaluation(1.0, clients)["loss"])
        6.5
    """

    values: Any
    mask: Any


def pad(sequences: Iterable[ArrayLike], length: int | None = None) -> Masked:
    """Makes one column of sequences that differ in length, such as tokenised sentences.

    Args:
        sequences: A list or an array for each example.
        length: If given, longer ones are cut to this, and all are padded to it. By
            default it is the length of the longest.

    Returns:
        A `Masked`, with a row for each sequence.

    Examples:
        >>> data.pad([[5, 6, 7], [8]]).values.tolist()
        [[5, 6, 7], [8, 0, 0]]
    """
    if length is not None and length < 1:
        raise ValueError(f"`length` must be at least 1, got {length}.")
    arrays = list(map(foreign.to_numpy, sequences))
    for row, x in enumerate(arrays):
        if not x.ndim or x.dtype.kind in "OSU":
            raise TypeError(
                f"Sequence {row} is not a list of numbers. Tokenise text first."
            )
    filled = [x for x in arrays if len(x)] or [np.zeros(0, np.int32)]
    return of_flat(
        np.concatenate(filled), np.array(list(map(len, arrays)), int), length
    )


def of_flat(values: np.ndarray, lengths: np.ndarray, length: int | None) -> Masked:
    """As `pad`, for sequences that lie end to end."""
    mask = np.arange(length or max(lengths.max(initial=0), 1)) < lengths[:, None]
    if lengths.max(initial=0) > mask.shape[1]:
        starts = np.repeat(np.cumsum(lengths) - lengths, lengths)
        values = values[np.arange(len(values)) - starts < mask.shape[1]]
    padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    padded[mask] = values
    return Masked(padded, mask)
