"""Caches that forget what was used least recently."""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """Unlike `functools.lru_cache`, it makes a value only once under threads."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._values: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            value = self._values.pop(key, None)
            self._values[key] = value = make() if value is None else value
            if len(self._values) > self._size:
                self._values.popitem(last=False)
            return value

    def forget(self, key: Hashable) -> None:
        """Takes no lock, since the garbage collector may call it at any time."""
        self._values.pop(key, None)


class ByComputation(Generic[T]):
    """Keeps what `make` made of a computation for as long as that lives."""

    def __init__(self, make: Callable[[Any], T], size: float = 128) -> None:
        self._make = make
        self._recent = LRUCache[tuple[T, object]](size)

    def get(self, comp: object) -> T:
        # By identity: hashing serialises the proto, and equality ignores containers.
        key, recent = id(comp), self._recent

        def make() -> tuple[T, object]:
            return self._make(comp), weakref.ref(comp, lambda _: recent.forget(key))

        return recent.get(key, make)[0]
