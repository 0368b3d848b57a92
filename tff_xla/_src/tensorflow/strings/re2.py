"""Translates RE2's regular expressions, which TensorFlow uses, into Python's."""

import functools
import itertools
import re
import sys
import unicodedata

_POSIX = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}
_PERL = {"d": "0-9", "s": r"\t\n\f\r ", "w": "0-9A-Za-z_"}
_ASSERTIONS = {r"\A": r"\A", r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:(?!\b))"}
_VALID = r"(?![\udc80-\udcff])"  # Nothing matches the bytes that are not UTF-8.

_ESCAPE = r"\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\[0-7]{2,3}|\\."
_NAMED = r"\[:\^?\w+:\]"
_MEMBER = re.compile(rf"{_NAMED}|{_ESCAPE}|.", re.S)
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|\[\^?\]?(?:{_NAMED}|\\.|[^]])*\]|{_ESCAPE}|\(\?[\w-]+[:)]|\{{,|.",
    re.S,
)


@functools.cache
def _category(name: str) -> str:
    if not re.fullmatch("[CLMNPSZ][a-z]?", name):
        raise NotImplementedError(f"The Unicode class {name} is not supported.")

    def belongs(code: int) -> bool:
        category = unicodedata.category(chr(code))
        return category.startswith(name) and category != "Cn"

    groups = itertools.groupby(range(sys.maxunicode + 1), belongs)
    runs = [list(codes) for inside, codes in groups if inside]
    return "".join(rf"\U{run[0]:08x}-\U{run[-1]:08x}" for run in runs)


def _named_class(token: str) -> str | None:
    """Translates the likes of `\\d`, `\\pL` and `[:alpha:]`."""
    if token.startswith("[:"):
        ranges, negated = _POSIX[token.strip("[:^]")], "^" in token
    elif token[:2] in (r"\p", r"\P"):
        ranges = _category(token[2:].strip("{^}"))
        negated = token[1].isupper() != ("^" in token)
    elif token[0] == "\\" and token[1:].lower() in _PERL:
        ranges, negated = _PERL[token[1].lower()], token[1].isupper()
    else:
        return None
    return f"[{'^' * negated}{ranges}]"


def _literal(token: str) -> str:
    if token.startswith(r"\x{"):
        return re.escape(chr(int(token[3:-1], 16)))
    return token if token[0] == "\\" or token == "-" else re.escape(token)


def _bracketed(token: str) -> str:
    negated = token[1] == "^"
    members = _MEMBER.findall(token[1 + negated : -1])
    options = list(filter(None, map(_named_class, members)))
    # A named class ends a range, so each stretch between two is a class of its own.
    for named, stretch in itertools.groupby(members, lambda x: bool(_named_class(x))):
        if not named:
            options.append(f"[{''.join(map(_literal, stretch))}]")
    union = "|".join(options)
    return f"(?:{_VALID}(?!{union})(?s:.))" if negated else f"(?:{_VALID}(?:{union}))"


def _translate(token: str, multiline: bool) -> str:
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token[0] == "[" and len(token) > 1:
        return _bracketed(token)
    if one := _named_class(token) or (token == "." and token):
        return f"(?:{_VALID}{one})"
    if token == "$":  # Python's also matches before a final newline.
        return token if multiline else r"\Z"
    if token == "{,":
        return re.escape(token)
    return _ASSERTIONS.get(token) or (_literal(token) if token[0] == "\\" else token)


@functools.lru_cache
def pattern(source: bytes) -> re.Pattern[str]:
    """Compiles a pattern, for text that is decoded with "surrogateescape"."""
    tokens = _TOKEN.findall(source.decode())
    flags = [i for i, x in enumerate(tokens) if x.startswith("(?") and "m" in x]
    try:
        if flags and (flags != [0] or not tokens[0].endswith(")")):
            raise re.error("the flag `m` must hold for the whole pattern")
        return re.compile("".join(_translate(x, bool(flags)) for x in tokens))
    except re.error as error:
        message = f"The pattern {source!r} is not supported: {error}."
        raise NotImplementedError(message) from None
