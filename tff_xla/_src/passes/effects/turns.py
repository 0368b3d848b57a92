"""Numbers the runs of a local computation, so that seeded generators can go on.

In TensorFlow, a seeded random op gives new numbers each time that it runs. Compiled
code keeps no state, so the op derives its numbers from the run's *turn*. That is three
words: how many calls or clients the program had before, the number of the step among
those that use the local computation, and the run's number in that step.
"""

import contextlib
import contextvars
import dataclasses
import itertools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla._src.passes.effects import primitives


@dataclasses.dataclass(frozen=True)
class _Place:
    calls: int = 0  # Before this call, as are the clients.
    clients: int = 0
    call: object = None
    step: Hashable = None
    client: int | None = None
    runs: Iterator[int] | None = None


_place = contextvars.ContextVar("place", default=_Place())  # noqa: B039 (it is frozen)


@contextlib.contextmanager
def _at(**changes: Any) -> Iterator[None]:
    token = _place.set(dataclasses.replace(_place.get(), **changes))
    try:
        yield
    finally:
        _place.reset(token)


class Tally:
    """Counts the calls of one program, and their clients."""

    def __init__(self) -> None:
        self._lock, self._calls, self._clients = threading.Lock(), 0, 0

    def call(self, count: int) -> contextlib.AbstractContextManager[None]:
        """Returns the scope of the next call, which has `count` clients."""
        with self._lock:
            calls, clients = self._calls, self._clients
            self._calls, self._clients = (calls + 1) % 2**32, (clients + count) % 2**32
        return _at(calls=calls, clients=clients, call=object(), client=None)


def earlier() -> tuple[int, int]:
    """Returns how many calls, and how many clients, came before this call."""
    place = _place.get()
    return place.calls, place.clients


def this_call() -> object:
    """Returns an object that stands for the running call, or else `None`."""
    return _place.get().call


def in_step(step: Hashable) -> contextlib.AbstractContextManager[None]:
    """Returns the scope in which a step is traced or run."""
    return _at(step=step, runs=itertools.count())


def on_client(client: int | None) -> contextlib.AbstractContextManager[None]:
    """Returns the scope in which a client, or the server, runs a step eagerly."""
    return _at(client=client, runs=itertools.count())


class Turns:
    """Gives one local computation its turns."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, int] = {}

    def take(self) -> jax.Array:
        """Returns the turn of this run, as a uint32[3]. The first is all zeros."""
        step = self._steps.setdefault(_place.get().step, len(self._steps))
        return primitives.turn_p.bind(step=step)


def _concrete(*, step: int) -> jax.Array:
    place = _place.get()
    before = place.calls if place.client is None else place.clients + place.client
    run = next(place.runs) if place.runs else 0
    return jnp.asarray(np.array([before % 2**32, step, run], np.uint32))


primitives.turn_p.def_impl(_concrete)
