"""Numbers the labels that a data set is split by, and refuses those that mislead."""

import collections

import numpy as np
from numpy.typing import ArrayLike

from tff_xla.data import _spellings

_FEW = 20  # So many different values are classes, whatever they look like.


def column(labels: ArrayLike, name: str = "labels") -> np.ndarray:
    """Returns one label for each example, none of which is missing."""
    import pandas as pd

    array = np.asarray(labels)
    if array.ndim == 0 or array.size != len(array):
        raise ValueError(
            f"Expected one label for each example, got the shape {array.shape}. For "
            "one-hot labels, pass their `argmax`."
        )
    if (missing := pd.isna(array := array.ravel())).any():
        raise ValueError(
            f"`{name}` has a missing value in row {missing.argmax()}, counting from 0. "
            "Fill it, or drop the row."
        )
    if array.dtype == object:
        array = np.array(array.tolist())
    if array.dtype.kind == "U":
        texts = array.tolist()
        counts = collections.Counter(texts)
        if fault := _spellings.missing(counts, markers=True) or _spellings.twins(
            counts
        ):
            raise ValueError(
                f"`{name}` has {fault.text!r} in row {texts.index(fault.text)}, "
                f"counting from 0. {fault.cause}, or pass a code for each class."
            )
    return array


def codes(labels: np.ndarray) -> np.ndarray:
    """Numbers the labels from 0 on, in sorted order."""
    return np.unique(labels, return_inverse=True)[1]


def require_classes(labels: np.ndarray) -> None:
    """Refuses a continuous target, of which each value would be a class of its own."""
    values = np.unique(labels)
    many, each = len(values) > _FEW, len(labels) / max(len(values), 1)
    if labels.dtype.kind == "f" and (values % 1 != 0).any():
        is_continuous = many or each < 2
    else:
        has_gaps = (
            many
            and labels.dtype.kind in "iuf"
            and float(values[-1]) - float(values[0]) >= len(values)
        )
        is_continuous = many and each < (5 if has_gaps else 2)
    if is_continuous:
        raise ValueError(
            f"The {len(labels)} labels have {len(values)} different values, such as "
            f"{values[len(values) // 2]}, so they look continuous, and not like "
            "classes. Bin them first, as `pd.qcut(labels, 10, labels=False)` does. If "
            "they are classes, number them from 0 on, and merge the rarest."
        )


def groups(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """Lists the positions of each code, from 0 to `count` - 1, in ascending order."""
    ends = np.cumsum(np.bincount(codes, minlength=count))
    return np.split(np.argsort(codes, kind="stable"), ends)[:-1]
