"""Ops between UTF-8 text and code points."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import (
    each,
    row_splits,
    vector,
)

_DEFAULTS = {
    "errors": "replace",
    "replacement_char": 0xFFFD,
    "replace_control_characters": False,
    "Tsplits": np.dtype(np.int64),
}
_ENCODINGS = {"UTF-8": "utf-8", "UTF-16-BE": "utf-16-be", "UTF-32-BE": "utf-32-be"}
_INVALID = -1


def _scan(text: bytes) -> Iterator[tuple[int, int]]:
    """Yields each code point, or `_INVALID` for a broken sequence, and its offset."""
    offset = 0
    while offset < len(text):
        try:
            valid, broken = text[offset:].decode(), 0
        except UnicodeDecodeError as error:
            valid = text[offset : offset + error.start].decode()
            broken = error.end - error.start
        for character in valid:
            yield ord(character), offset
            offset += len(character.encode())
        if broken:
            yield _INVALID, offset
            offset += broken


def _decode(node: Node, text: bytes) -> list[tuple[int, int]]:
    if node["input_encoding"].upper().replace("-", "") != "UTF8":
        raise NotImplementedError("Only UTF-8 can be decoded.")
    found = []
    for code, offset in _scan(text):
        if code == _INVALID and node["errors"] == "strict":
            raise ValueError("Invalid formatting on input string.")
        if code != _INVALID and not (node["replace_control_characters"] and code < 32):
            found.append((code, offset))
        elif node["errors"] != "ignore":
            found.append((node["replacement_char"], offset))
    return found


def _encode(node: Node, codes: Iterable[int]) -> bytes:
    return "".join(map(chr, codes)).encode(_ENCODINGS[node["output_encoding"]])


@numpy_rule(
    "UnicodeDecode",
    "UnicodeDecodeWithOffsets",
    outputs=("row_splits", "char_values", "char_to_byte_starts"),
    defaults=_DEFAULTS,
)
def _unicode_decode(node: Node, x: np.ndarray) -> tuple[np.ndarray, ...]:
    rows = [_decode(node, text) for text in x.flat]
    codes, offsets = np.array([*itertools.chain(*rows)], np.int64).reshape(-1, 2).T
    splits = row_splits(map(len, rows), node["Tsplits"])
    return splits, codes.astype(np.int32), offsets


@numpy_rule("UnicodeEncode", defaults=_DEFAULTS)
def _unicode_encode(node: Node, codes: np.ndarray, splits: np.ndarray) -> np.ndarray:
    surrogate = (codes >= 0xD800) & (codes <= 0xDFFF)
    invalid = surrogate | (codes < 0) | (codes > 0x10FFFF)
    if node["errors"] == "strict" and invalid.any():
        raise ValueError("Code point is out of range for Unicode, or a surrogate.")
    codes = np.where(invalid, node["replacement_char"], codes)
    kept = ~invalid | (node["errors"] != "ignore")
    rows = itertools.starmap(slice, itertools.pairwise(splits))
    return vector(_encode(node, codes[row][kept[row]]) for row in rows)


@numpy_rule("UnicodeTranscode", defaults=_DEFAULTS)
def _transcode(node: Node, x: np.ndarray) -> np.ndarray:
    return each(lambda text: _encode(node, (c for c, _ in _decode(node, text))), x)
