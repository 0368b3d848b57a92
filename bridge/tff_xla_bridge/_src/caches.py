"""A cache that forgets what was used least recently."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Holds values whose sizes add up to at most `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._entries = collections.OrderedDict[Hashable, tuple[T, int]]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def values(self) -> list[T]:
        """Lists the values, from the one that was used last."""
        with self._lock:
            return [value for value, _ in reversed(self._entries.values())]

    def put(self, key: Hashable, value: T, size: int = 1) -> list[Hashable]:
        """Returns the keys that it forgot, which may include `key`."""
        if size > self._capacity:
            return [key]
        with self._lock:
            self._used += size - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, size
            forgotten = []
            while self._used > self._capacity:
                oldest, (_, freed) = self._entries.popitem(last=False)
                self._used -= freed
                forgotten.append(oldest)
            return forgotten
