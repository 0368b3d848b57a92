"""Ops that measure, cut, join and split strings."""

import itertools
import math
import re
from typing import Any

import numpy as np

from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.strings import string_tensors

Array = np.ndarray
_BYTES = {"unit": "BYTE"}
_SEPARATOR = {"separator": ""}
_SPARSE = ("indices", "values", "shape")


def _starts(node: graphs.Node, text: bytes) -> Any:
    return (
        range(len(text))
        if node["unit"] == "BYTE"
        else string_tensors.character_starts(text)
    )


@op_registry.rule("StringLength", defaults=_BYTES, inputs="numpy")
def _length(node: graphs.Node, x: Array) -> Any:
    return string_tensors.each(lambda text: len(_starts(node, text)), x, dtype=np.int32)


@op_registry.rule("Substr", defaults=_BYTES, inputs="numpy")
def _substring(node: graphs.Node, *inputs: Array) -> Any:
    def cut(text: bytes, position: Any, length: Any) -> bytes:
        offsets = [*_starts(node, text), len(text)]
        count = len(offsets) - 1
        if not -count <= position <= count:
            raise ValueError(f"pos {position} out of range for string {text!r}.")
        if length < 0 and node["unit"] != "BYTE":
            return b""
        first = int(position) + count * bool(position < 0)
        last = count if length < 0 else min(first + int(length), count)
        return text[offsets[first] : offsets[last]]

    return string_tensors.each(cut, *inputs)


@op_registry.rule("StringStrip", inputs="numpy")
def _strip(node: graphs.Node, x: Array) -> Any:
    return string_tensors.each(bytes.strip, x)


@op_registry.rule(
    "StringLower", "StringUpper", defaults={"encoding": ""}, inputs="numpy"
)
def _change_case(node: graphs.Node, x: Array) -> Any:
    def change(text: Any) -> Any:
        return text.lower() if node.op == "StringLower" else text.upper()

    if not node["encoding"]:
        return string_tensors.each(change, x)
    return string_tensors.each(
        lambda text: change(text.decode(errors="replace")).encode(), x
    )


@op_registry.rule("StringJoin", defaults=_SEPARATOR, inputs="numpy")
def _join(node: graphs.Node, *inputs: Array) -> Any:
    return string_tensors.each(
        lambda *parts: node.binary("separator").join(parts), *inputs
    )


@op_registry.rule(
    "ReduceJoin", defaults={"keep_dims": False, **_SEPARATOR}, inputs="numpy"
)
def _reduce_join(node: graphs.Node, x: Array, axis: Array) -> Any:
    # The axis that is listed first is joined first, so it varies fastest.
    axes = [int(np.arange(x.ndim)[a]) for a in axis.flat][::-1]
    kept = [a for a in range(x.ndim) if a not in axes]
    counts = [math.prod(x.shape[a] for a in group) for group in (kept, axes)]
    rows = x.transpose(kept + axes).reshape(counts)
    joined = string_tensors.vector(map(node.binary("separator").join, rows))
    result = joined.reshape([x.shape[a] for a in kept])
    return np.expand_dims(result, axes) if node["keep_dims"] else result


@op_registry.rule("UnsortedSegmentJoin", defaults=_SEPARATOR, inputs="numpy")
def _segment_join(node: graphs.Node, x: Array, ids: Array, count: Array) -> Any:
    if np.any((ids < 0) | (ids >= count)):
        raise ValueError("segment_ids are not allowed to exceed num_segments.")
    result = np.full((int(count), *x.shape[ids.ndim :]), b"", object)
    for segment in np.unique(ids):
        result[segment, ...] = _join(node, *x[ids == segment][:, None])[0]
    return result


@op_registry.rule(
    "StringSplit", outputs=_SPARSE, defaults={"skip_empty": True}, inputs="numpy"
)
def _split_at_any(node: graphs.Node, x: Array, delimiters: Array) -> Any:
    def split(text: bytes) -> list[bytes]:
        if not text or not delimiters.item():
            return [bytes([byte]) for byte in text]
        parts = re.split(b"[%s]" % re.escape(delimiters.item()), text)
        return [part for part in parts if part or not node["skip_empty"]]

    return string_tensors.sparse(list(map(split, x)))


@op_registry.rule(
    "StringSplitV2", outputs=_SPARSE, defaults={"maxsplit": -1}, inputs="numpy"
)
def _split(node: graphs.Node, x: Array, separator: Array) -> Any:
    limit = node["maxsplit"]
    if limit == 0:
        return string_tensors.sparse([[text] for text in x])
    return string_tensors.sparse(
        [text.split(separator.item() or None, limit) for text in x]
    )


@op_registry.rule("StringNGrams", outputs=("ngrams", "ngrams_splits"), inputs="numpy")
def _n_grams(node: graphs.Node, x: Array, splits: Array) -> Any:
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
    return string_tensors.sparse(rows)[1], string_tensors.row_splits(
        map(len, rows), splits.dtype
    )
