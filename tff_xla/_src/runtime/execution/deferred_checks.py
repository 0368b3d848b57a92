"""Lets a call return before the devices have finished its checks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

Check = Callable[[], None]


class _Thread(threading.local):
    waiting: list[Check] | None = None  # Unless checks are made at once.


_thread = _Thread()


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Lets calls return before the devices have made their checks.

    A call with checks, such as a secure sum's bounds, normally waits for the devices,
    so that it can raise. Inside this block it returns at once, and the next cohort is
    packed and sent while the devices work. A check that fails is raised by this
    thread's next call, or else at the end of the block. A block inside another begins
    by making the checks that the outer one has put off.

    Yields:
        Nothing; use it in a `with` statement.

    Examples:
        >>> @fl.federated_computation(fl.FederatedType(np.int32, fl.CLIENTS))
        ... def total(x):
        ...     return fl.federated_secure_sum(x, max_input=9)
        >>> with tff_xla.deferred_checks():
        ...     result = total([1, 10])  # The error comes when the block ends.
        Traceback (most recent call last):
        tff_xla...CheckError: On client 1: `federated_secure_sum` got a value above ...
    """
    outer = _thread.waiting
    while outer:
        outer.pop(0)()
    _thread.waiting = []
    try:
        yield
    finally:
        waiting, _thread.waiting = _thread.waiting, outer
        for check in waiting:  # Also after an error, of which this may be the cause.
            check()


def now_or_later(check: Check) -> None:
    """Makes a check, or keeps it if this thread defers them."""
    if _thread.waiting is None:
        check()
    else:
        _thread.waiting.append(check)


@contextlib.contextmanager
def one_call(explain: Callable[[Exception], None]) -> Iterator[None]:
    """Applies `explain` to this call's errors, and then checks the call before it."""
    if (earlier := _thread.waiting) is not None:
        _thread.waiting = []
    try:
        yield
    except Exception as error:
        explain(error)
        raise
    finally:
        if earlier is not None:
            own = _thread.waiting or []
            _thread.waiting = [functools.partial(_explained, c, explain) for c in own]
            for check in earlier:
                try:
                    check()
                except Exception:
                    _thread.waiting = []  # This call began from a result that failed.
                    raise


def _explained(check: Check, explain: Callable[[Exception], None]) -> None:
    try:
        check()
    except Exception as error:
        explain(error)
        raise
