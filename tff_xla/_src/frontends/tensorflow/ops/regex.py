"""Ops that match and replace regular expressions, with TensorFlow's engine, RE2."""

import contextlib
import re
from typing import Any

import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import each


def _compile(source: bytes) -> Any:
    """Returns RE2's pattern, which is used like one of Python's `re`."""
    import re2  # Here, so that the other ops also run where it is not installed.

    options = re2.Options()
    options.log_errors = False  # Or it would also write them to stderr.
    try:
        return re2.compile(source, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        message = f"The pattern {source!r} is not supported: {reason}."
        raise NotImplementedError(message) from None


@numpy_rule("RegexFullMatch", "StaticRegexFullMatch")
def _full_match(node: Node, x: np.ndarray, *given: np.ndarray) -> np.ndarray:
    pattern = _compile(given[0].item() if given else node.binary("pattern"))
    return each(lambda text: bool(pattern.fullmatch(text)), x, dtype=bool)


def _expand(rewrite: bytes, match: Any) -> bytes:
    def piece(escape: re.Match[bytes]) -> bytes:
        return b"\\" if escape[1] == b"\\" else match[int(escape[1])] or b""

    return re.sub(rb"\\([0-9\\])", piece, rewrite)


def _character_length(text: bytes, start: int) -> int:
    """Returns how many bytes the character at `start` has, or 1 if it is not UTF-8."""
    for length in (1, 2, 3, 4):
        with contextlib.suppress(UnicodeDecodeError):
            text[start : start + length].decode(errors="surrogatepass")
            return length
    return 1


def _replace(pattern: Any, rewrite: bytes, text: bytes, every: bool) -> bytes:
    """Does what RE2 does in C++. The library's `sub` follows Python's `re` instead."""
    pieces: list[bytes] = []
    done = start = 0
    while start <= len(text) and (match := pattern.search(text, start)):
        if pieces and match.end() == done:  # An empty match right after another.
            start += _character_length(text, start)
            continue
        pieces += [text[done : match.start()], _expand(rewrite, match)]
        done = start = match.end()
        if not every:
            break
    return b"".join(pieces) + text[done:]


@numpy_rule("RegexReplace", "StaticRegexReplace", defaults={"replace_global": True})
def _regex_replace(node: Node, x: np.ndarray, *given: np.ndarray) -> np.ndarray:
    settings = [y.item() for y in given] or map(node.binary, ("pattern", "rewrite"))
    source, rewrite = settings
    pattern, every = _compile(source), node["replace_global"]
    escapes = set(re.findall(rb"\\(.?)", rewrite))
    if not escapes <= {b"\\", *(b"%d" % i for i in range(pattern.groups + 1))}:
        raise NotImplementedError(f"The rewrite {rewrite!r} has an invalid escape.")
    return each(lambda text: _replace(pattern, rewrite, text, every), x)
