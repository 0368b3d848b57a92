"""Sets a context variable for the length of a `with` block."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    """Does what `with variable.set(value)` does from Python 3.14 on."""
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)
