"""Decides what the codes of a column of strings stand for."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tff_xla.data import _spellings

if TYPE_CHECKING:  # It imports Arrow, which `import tff_xla.data` does not need.
    from tff_xla.data._columns import Column


def inferred(columns: Sequence[Column], is_label: bool) -> tuple[str, ...] | None:
    """Returns the sorted strings of one column of each table, or `None` for numbers.

    It raises if the strings may not be what they seem: the names of different classes.
    """
    names = [x.names() for x in columns]
    if all(x is None for x in names):
        return None
    classes = tuple(sorted({text for x in names for text in x or ()}))
    counts = collections.Counter[str]()
    for column in columns:
        counts.update(column.counts)
    if _spellings.are_characters(counts) or _are_codes(counts, is_label):
        return classes
    if any(x.is_categorical for x in columns):
        # `astype("category")` also takes numbers that one `?` has made text of.
        fault = _spellings.numbers(counts) and _spellings.missing(counts, markers=True)
    else:
        fault = (
            _spellings.numbers(counts)
            or _spellings.file_names(counts)
            or _free_text(counts, is_label)
        )
    fault = fault or _spellings.misspelt(counts, is_label)
    for column in columns:
        column.check(
            fault, "If the strings are classes as they are, list them in `classes`."
        )
    return classes


def _are_codes(counts: collections.Counter[str], is_label: bool) -> bool:
    """Tells digits that name classes, as zip codes do, from amounts read as text."""
    if counts.keys() == set(map(str, range(len(counts)))):
        return True
    if len(set(map(len, counts))) > 1 or not all(map(str.isdecimal, counts)):
        return False
    are_few = len(counts) <= min(_spellings.FEW, counts.total() / 2)
    return (is_label and are_few) or any(x[0] == "0" and x[1:] for x in counts)


def _free_text(
    counts: collections.Counter[str], is_label: bool
) -> _spellings.Fault | None:
    are_unique = len(counts) > max(_spellings.FEW, 0.9 * counts.total())
    if are_unique and (is_label or 2 * sum(" " in x for x in counts) > len(counts)):
        cause = "Hardly any string repeats, as in free text. Tokenise or convert it"
        return _spellings.Fault(next(iter(counts)), cause)
    return None
