"""Numbers the labels that a data set is split by, and refuses those that mislead."""

import collections

import numpy as np
from numpy.typing import ArrayLike

from tff_xla.data import _spellings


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
        if fault := _spellings.misspelt(counts, markers=True):
            raise ValueError(
                f"`{name}` has {fault.text!r} in row {texts.index(fault.text)}, "
                f"counting from 0. {fault.cause}, or pass a code for each class."
            )
    return array


def codes(labels: np.ndarray) -> np.ndarray:
    """Numbers the labels from 0 on, in sorted order."""
    return np.unique(labels, return_inverse=True)[1]


def ranks(values: ArrayLike) -> np.ndarray:
    """Numbers amounts or times from 0 on, in ascending order."""
    import pandas as pd

    # NumPy would sort categories by their names, and times in a zone one by one.
    if isinstance(dtype := getattr(values, "dtype", None), pd.DatetimeTZDtype):
        values = pd.DatetimeIndex(values).tz_convert(None)
    elif isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        places = pd.Categorical(values).codes
        values = np.where(places < 0, np.nan, places)
    if (array := column(values, "values")).dtype.kind in "SU":
        raise ValueError(
            f"`values` has text, such as {array[0].item()!r}, which would be sorted by "
            "its letters. Convert it with `pd.to_datetime` or `pd.to_numeric`."
        )
    return codes(array)


def require_classes(labels: np.ndarray) -> None:
    """Refuses a continuous target, of which each value would be a class of its own."""
    values = np.unique(labels)
    if len(labels) < _fewest_rows(values) * len(values):
        raise ValueError(
            f"The {len(labels)} labels have {len(values)} different values, such as "
            f"{values[len(values) // 2]}, so they look continuous, and not like "
            "classes. Bin them first, as `pd.qcut(labels, 10, labels=False)` does, or "
            "use `split_sorted`. If they are classes, number them from 0 on, and merge "
            "the rarest."
        )


def _fewest_rows(values: np.ndarray) -> float:
    """Returns how often these values must occur, on average, to pass for classes."""
    many = len(values) > _spellings.FEW
    if values.dtype.kind == "f" and (values % 1 != 0).any():
        return np.inf if many else 2
    if not many:
        return 0
    if values.dtype.kind == "U":
        are_amounts = _spellings.numbers(dict.fromkeys(values.tolist(), 1)) is not None
    elif values.dtype.kind in "iuf":  # Classes are numbered without gaps.
        are_amounts = float(values[-1]) - float(values[0]) >= len(values)
    else:
        are_amounts = False
    if are_amounts:
        return 10 if len(values) > 1000 else 5
    return 1.1  # Nearly every row would be a class of its own.


def groups(codes: np.ndarray, count: int) -> list[np.ndarray]:
    """Lists the positions of each code, from 0 to `count` - 1, in ascending order."""
    ends = np.cumsum(np.bincount(codes, minlength=count))
    return np.split(np.argsort(codes, kind="stable"), ends)[:-1]
