"""Lets a call return before the devices have finished its checks."""

import contextlib
import threading
from collections.abc import Callable, Iterator

Check = Callable[[], None]


class _Thread(threading.local):
    waiting: list[Check] | None = None  # Unless checks are made at once.


_thread = _Thread()


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Inside the block, a failed check is raised by the next call or at its end.

    A call with checks, such as a secure sum's bounds, otherwise waits for the devices.
    With this, the next cohort is packed and sent while they work. A block inside
    another begins by making the checks that the outer one has put off.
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
            _thread.waiting = [_explaining(check, explain) for check in own]
            for check in earlier:
                try:
                    check()
                except Exception:
                    _thread.waiting = []  # This call began from a result that failed.
                    raise


def _explaining(check: Check, explain: Callable[[Exception], None]) -> Check:
    def explained() -> None:
        try:
            check()
        except Exception as error:
            explain(error)
            raise

    return explained
