"""Ops that match and replace regular expressions."""

import re
from typing import Any

import numpy as np

from tff_xla._src.tensorflow.graph import graphs, op_registry
from tff_xla._src.tensorflow.strings import re2, string_tensors

Array = np.ndarray


def _decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


@op_registry.rule("RegexFullMatch", "StaticRegexFullMatch", inputs="numpy")
def _full_match(node: graphs.Node, x: Array, *given: Array) -> Any:
    pattern = re2.pattern(given[0].item() if given else node.binary("pattern"))
    return string_tensors.each(
        lambda text: bool(pattern.fullmatch(_decode(text))), x, dtype=bool
    )


def _expand(rewrite: str, match: re.Match[str]) -> str:
    def piece(escape: re.Match[str]) -> str:
        return "\\" if escape[1] == "\\" else match[int(escape[1])] or ""

    return re.sub(r"\\([0-9\\])", piece, rewrite)


def _replace(pattern: re.Pattern[str], rewrite: str, text: str, every: bool) -> str:
    pieces: list[str] = []
    done = start = 0
    while start <= len(text) and (match := pattern.search(text, start)):
        # Unlike Python, RE2 skips an empty match right after another match.
        if pieces and match.end() == done:
            start += 1
            continue
        pieces += [text[done : match.start()], _expand(rewrite, match)]
        done = start = match.end()
        if not every:
            break
    return "".join(pieces) + text[done:]


@op_registry.rule(
    "RegexReplace",
    "StaticRegexReplace",
    defaults={"replace_global": True},
    inputs="numpy",
)
def _regex_replace(node: graphs.Node, x: Array, *given: Array) -> Any:
    source, raw = [y.item() for y in given] or map(node.binary, ("pattern", "rewrite"))
    pattern, rewrite = re2.pattern(source), _decode(raw)
    escapes = set(re.findall(r"\\(.?)", rewrite))
    if not escapes <= {"\\", *map(str, range(pattern.groups + 1))}:
        raise NotImplementedError(f"The rewrite {raw!r} has an invalid escape.")

    def replace(text: bytes) -> bytes:
        result = _replace(pattern, rewrite, _decode(text), node["replace_global"])
        return result.encode(errors="surrogateescape")

    return string_tensors.each(replace, x)
