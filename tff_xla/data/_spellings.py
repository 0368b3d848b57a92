"""Finds strings that would mislead if they were taken as they are.

Each function takes the different strings of a column, with how many rows have each,
and returns the `Fault` that it finds, or `None`.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

Counts = Mapping[str, int]

# Also as a spreadsheet shows one: "1,5", "1 200", "$3", "12%" and "2.5 kg".
_SIGN = r"[-+\N{MINUS SIGN}($€£¥\s]*"
_NUMBER = re.compile(
    rf"{_SIGN}([.,]?\d[\d.,'\s]*(e[-+]?\d+)?[%$€£¥)\s]*|\d+[.,]\d+\s*[a-z]+\s*)", re.I
)
_FILE = re.compile(
    r".*\S\.(jpe?g|png|gif|bmp|tiff?|webp|p[bgp]m|dcm|nii|wav|flac|mp[34]|ogg|avi|np[yz]"
    r"|pt|h5|mat|pkl|txt|csv|json|gz)",
    re.I,
)
_MISSING = {"?", "n/a", "#n/a", "nan", "null"}


class Fault(NamedTuple):
    """A string to point at, what is wrong with it, and what the user can do."""

    text: str
    cause: str


def numbers(counts: Counts) -> Fault | None:
    """Finds what keeps a column of mostly numbers from having been read as numbers."""
    alike = {text for text in counts if _NUMBER.fullmatch(text)}
    if not _are_most(alike, counts):
        return None
    for text in counts:
        if text not in alike:
            return Fault(text, "It is not a number, as the others are. Mend or drop it")
    text = next((x for x in counts if not _is_float(x)), next(iter(counts)))
    return Fault(text, "It is a number that was read as text. Convert the column")


def booleans(counts: Counts) -> Fault | None:
    """Finds what keeps a column of mostly Booleans from having been read as such."""
    alike = {text for text in counts if text.casefold() in ("true", "false")}
    odd = [text for text in counts if text not in alike]
    if not odd or not _are_most(alike, counts):
        return None
    return Fault(odd[0], "It is not a Boolean, as the others are. Mend or drop it")


def file_names(counts: Counts) -> Fault | None:
    """Finds the first of a column that mostly has the names of files."""
    names = [text for text in counts if _FILE.fullmatch(text)]
    if not _are_most(set(names), counts):
        return None
    return Fault(names[0], "It is the name of a file, and not its contents. Load it")


def twins(counts: Counts) -> Fault | None:
    """Finds the rarer of two strings that a reader would take for one word."""
    seen: dict[str, str] = {}
    for text in counts:
        if (other := seen.setdefault(_word(text), text)) != text:
            rare, usual = sorted([text, other], key=counts.__getitem__)
            return Fault(
                rare,
                f"It differs from {usual!a} only in case, spaces, encoding or a final "
                "period. Spell them alike",
            )
    return None


def missing(counts: Counts, markers: bool = False) -> Fault | None:
    """Finds a blank, or with `markers` also a string such as `?`."""
    for text in counts:
        if not text.strip() or (markers and text.strip().casefold() in _MISSING):
            return Fault(
                text, "It looks like a missing value. Fill it, or drop the row"
            )
    return None


def _word(text: str) -> str:
    word = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not word.isprintable():
        word = "".join(filter(str.isprintable, word))
    return word.removesuffix(".") if word.strip(".") else word


def _are_most(some: set[str], counts: Counts) -> bool:
    """Tells whether `some` are at least half of the strings, or of the rows."""
    rows = sum(map(counts.__getitem__, some))
    return bool(some) and (
        2 * len(some) >= len(counts) or 2 * rows >= sum(counts.values())
    )


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
