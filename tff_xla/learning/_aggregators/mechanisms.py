"""Finds a private aggregator through whatever wraps it.

`train` must know whether a process is private, to sample its cohorts as `epsilon`
assumes. A user's wrapper need not pass on `noise_multiplier` or `settings`, but it has
to call what it wraps. So private code announces each call as a `Mechanism`, to the
listeners that `Process` and `train` have put in a context variable.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, ParamSpec

from tff_xla.learning._federated import T

_P = ParamSpec("_P")


class Mechanism(NamedTuple):
    """One use of Gaussian noise."""

    noise_multiplier: float
    cohort_size: float | None = None  # What it expects, if that is known.
    clients: int | None = None  # How many it is about to get, if a round is starting.
    period: int | None = None  # For DP-FTRL, the rounds in one pass over the clients.


Listener = Callable[[Mechanism], None]
_listeners = contextvars.ContextVar[tuple[Listener, ...]]("listeners", default=())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Calls `listener` with each mechanism that the block uses."""
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def announce(mechanism: Mechanism) -> bool:
    """Tells the listeners; returns whether there are any."""
    for listener in _listeners.get():
        listener(mechanism)
    return bool(_listeners.get())


def announcing(fn: Callable[_P, T], mechanism: Mechanism) -> Callable[_P, T]:
    """Returns `fn`, which now announces `mechanism` unless it announces others."""

    @functools.wraps(fn)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> T:
        inner: list[Mechanism] = []
        with listening(inner.append):
            result = fn(*args, **kwargs)
        if not inner:
            announce(mechanism)
        return result

    return call


def noise_multiplier(mechanisms: Sequence[Mechanism]) -> float | None:
    """Returns the multiplier of one mechanism that is as private as these together."""
    multipliers = [mechanism.noise_multiplier for mechanism in mechanisms]
    if len(multipliers) < 2 or 0 in multipliers:
        return min(multipliers, default=None)
    return sum(multiplier**-2 for multiplier in multipliers) ** -0.5


def leak(message: str, *, declared: bool) -> None:
    """Refuses a leak, or warns of it if a wrapper claims no privacy for itself."""
    if declared:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
