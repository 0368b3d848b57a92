"""Finds strings that would mislead if they were taken as they are.

Each function takes the different strings of a column, with how many rows have each,
and returns the `Fault` that it finds, or `None`.
"""

import re
import unicodedata
from collections.abc import Mapping
from typing import NamedTuple

Counts = Mapping[str, int]

FEW = 20  # So many different values are classes, even if none repeats.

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


def misspelt(counts: Counts, markers: bool = False) -> Fault | None:
    """Finds a string that is no name of its own: a missing value, or another's twin."""
    return None if are_characters(counts) else missing(counts, markers) or twins(counts)


def are_characters(counts: Counts) -> bool:
    """Tells the characters of a text, in which a space, `?` and case have a meaning.

    They are more than one alphabet with a few strays has, or spaces are common.
    """
    has_words = len(counts) * counts.get(" ", 0) >= sum(counts.values())
    return len(counts) > (10 if has_words else 30) and set(map(len, counts)) == {1}


def twins(counts: Counts) -> Fault | None:
    """Finds the rarer of two strings that a reader would take for one word."""
    seen: dict[str, str] = {}
    for text in counts:
        if (other := seen.setdefault(_word(text), text)) != text:
            if _are_tokens(counts):
                return None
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


def _are_tokens(counts: Counts) -> bool:
    """Tells generated keys such as `xWv4`: of one length, with capitals anywhere."""
    if len(set(map(len, counts))) > 1 or any(" " in text for text in counts):
        return False
    mixed = (text for text in counts if text not in (text.lower(), text.upper()))
    return len({tuple(map(str.isupper, text)) for text in mixed}) > 5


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
