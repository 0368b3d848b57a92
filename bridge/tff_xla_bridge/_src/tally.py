"""Counts the calls of all this process's contexts, for the command's last line."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterable

_MOST_PARTS = 5  # That the line names.

_lock = threading.Lock()
# The number of calls, by the parts of them that were not compiled.
_calls = collections.Counter[tuple[str, ...]]()


def add(not_compiled: Iterable[str]) -> None:
    """Counts a call that has returned."""
    with _lock:
        _calls[tuple(dict.fromkeys(not_compiled))] += 1


def summary() -> str:
    """Says how many calls were compiled, and what was not."""
    with _lock:
        calls = _calls.copy()
    if not calls:
        return "No call of a computation has returned from the bridge."
    parts = collections.Counter(part for key in calls.elements() for part in key)
    named = [f"{part} ({_some_calls(n)})" for part, n in parts.most_common(_MOST_PARTS)]
    if len(parts) > _MOST_PARTS:
        named.append(f"{len(parts) - _MOST_PARTS} more")
    text = f"Compiled {calls[()]} of {_some_calls(sum(calls.values()))} in full."
    return f"{text} Not compiled: {'; '.join(named)}." if named else text


def _some_calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"
