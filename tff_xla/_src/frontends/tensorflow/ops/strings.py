"""Ops that measure, cut, join and split strings."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import AnyStr

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings import string_tensors
from tff_xla._src.frontends.tensorflow.strings.string_tensors import (
    each,
    row_splits,
    vector,
)

_BYTES = {"unit": "BYTE"}
_SEPARATOR = {"separator": ""}
_SPARSE = ("indices", "values", "shape")


def _starts(node: Node, text: bytes) -> Sequence[int]:
    """Returns the offsets at which the bytes, or the characters of UTF-8, start."""
    if node["unit"] == "BYTE":
        return range(len(text))
    return [i for i, byte in enumerate(text) if byte & 0xC0 != 0x80]


@numpy_rule("StringLength", defaults=_BYTES)
def _length(node: Node, x: np.ndarray) -> np.ndarray:
    return each(lambda text: len(_starts(node, text)), x, dtype=np.int32)


@numpy_rule("Substr", defaults=_BYTES)
def _substring(node: Node, *inputs: np.ndarray) -> np.ndarray:
    def cut(text: bytes, position: int, length: int) -> bytes:
        offsets = [*_starts(node, text), len(text)]
        count = len(offsets) - 1
        if not -count <= position <= count:
            raise ValueError(f"pos {position} out of range for string {text!r}.")
        if length < 0 and node["unit"] != "BYTE":
            return b""
        first = int(position) + count * bool(position < 0)
        last = count if length < 0 else min(first + int(length), count)
        return text[offsets[first] : offsets[last]]

    return each(cut, *inputs)


@numpy_rule("StringStrip")
def _strip(node: Node, x: np.ndarray) -> np.ndarray:
    return each(bytes.strip, x)


@numpy_rule("StringLower", "StringUpper", defaults={"encoding": ""})
def _change_case(node: Node, x: np.ndarray) -> np.ndarray:
    def change(text: AnyStr) -> AnyStr:
        return text.lower() if node.op == "StringLower" else text.upper()

    if not node["encoding"]:
        return each(change, x)
    return each(lambda text: change(text.decode(errors="replace")).encode(), x)


@numpy_rule("StringJoin", defaults=_SEPARATOR)
def _join(node: Node, *inputs: np.ndarray) -> np.ndarray:
    return each(lambda *parts: node.binary("separator").join(parts), *inputs)


@numpy_rule("ReduceJoin", defaults={"keep_dims": False, **_SEPARATOR})
def _reduce_join(node: Node, x: np.ndarray, axis: np.ndarray) -> np.ndarray:
    # The axis that is listed first is joined first, so it varies fastest.
    axes = [int(np.arange(x.ndim)[a]) for a in axis.flat][::-1]
    kept = [a for a in range(x.ndim) if a not in axes]
    counts = [math.prod(x.shape[a] for a in group) for group in (kept, axes)]
    rows = x.transpose(kept + axes).reshape(counts)
    joined = vector(map(node.binary("separator").join, rows))
    result = joined.reshape([x.shape[a] for a in kept])
    return np.expand_dims(result, axes) if node["keep_dims"] else result


@numpy_rule("UnsortedSegmentJoin", defaults=_SEPARATOR)
def _segment_join(
    node: Node, x: np.ndarray, ids: np.ndarray, count: np.ndarray
) -> np.ndarray:
    if np.any((ids < 0) | (ids >= count)):
        raise ValueError("segment_ids are not allowed to exceed num_segments.")
    result = np.full((int(count), *x.shape[ids.ndim :]), b"", object)
    for segment in np.unique(ids):
        result[segment, ...] = _join(node, *x[ids == segment][:, None])[0]
    return result


@numpy_rule("StringSplit", outputs=_SPARSE, defaults={"skip_empty": True})
def _split_at_any(
    node: Node, x: np.ndarray, delimiters: np.ndarray
) -> tuple[np.ndarray, ...]:
    def split(text: bytes) -> list[bytes]:
        if not text or not delimiters.item():
            return [bytes([byte]) for byte in text]
        parts = re.split(b"[%s]" % re.escape(delimiters.item()), text)
        return [part for part in parts if part or not node["skip_empty"]]

    return string_tensors.sparse(list(map(split, x)))


@numpy_rule("StringSplitV2", outputs=_SPARSE, defaults={"maxsplit": -1})
def _split(node: Node, x: np.ndarray, separator: np.ndarray) -> tuple[np.ndarray, ...]:
    limit = node["maxsplit"]
    if limit == 0:
        return string_tensors.sparse([[text] for text in x])
    return string_tensors.sparse(
        [text.split(separator.item() or None, limit) for text in x]
    )


@numpy_rule("StringNGrams", outputs=("ngrams", "ngrams_splits"))
def _n_grams(
    node: Node, x: np.ndarray, splits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    def windows(tokens: list[bytes], width: int, pads: int) -> list[bytes]:
        left, right = ([node.binary(key)] * pads for key in ("left_pad", "right_pad"))
        padded = left + tokens + right
        starts = range(len(padded) - width + 1)
        return [node.binary("separator").join(padded[i : i + width]) for i in starts]

    def n_grams(tokens: list[bytes]) -> list[bytes]:
        most, found = node["pad_width"], []
        for width in node["ngram_widths"]:
            found += windows(tokens, width, min(width - 1, width if most < 0 else most))
        if tokens and not found and node["preserve_short_sequences"]:
            return windows(tokens, len(tokens) + 2 * most, most)
        return found

    rows = [
        n_grams(x[start:end].tolist()) if x.size else []
        for start, end in itertools.pairwise(splits)
    ]
    return string_tensors.sparse(rows)[1], row_splits(map(len, rows), splits.dtype)
