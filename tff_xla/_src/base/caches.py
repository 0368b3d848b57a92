"""Caches that forget what was used least recently."""

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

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


class ByOwner(Generic[T]):
    """Keeps a value for each owner, while both the owner and this cache are alive.

    The value is stored on the owner. A value may lead back to its owner, as a program
    does whose loss is a method of the object that holds the computation. Stored here,
    it would keep the owner alive; stored there, it is in a cycle that Python collects.
    """

    def __init__(self, size: float = 128) -> None:
        self._tickets = LRUCache[_Ticket](size)

    def get(self, owner: object, make: Callable[[], T]) -> T:
        # By identity: a computation's hash is slow, and its `==` ignores containers.
        key, tickets = id(owner), weakref.ref(self._tickets)

        def forget(_: object) -> None:
            if (alive := tickets()) is not None:
                alive.forget(key)

        def issue() -> _Ticket:
            ticket = _Ticket(weakref.ref(owner, forget))
            values = vars(owner).setdefault(
                "_tff_xla_cached", weakref.WeakKeyDictionary()
            )
            values[ticket] = make()
            return ticket

        ticket = self._tickets.get(key, issue)
        return vars(owner)["_tff_xla_cached"][ticket]


@dataclasses.dataclass(eq=False)
class _Ticket:
    """The weak key of a value, which is therefore dropped when its ticket is."""

    watcher: weakref.ref[object]  # Drops the ticket when the owner is freed.
