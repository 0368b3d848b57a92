"""The error for a value that does not have its type."""

import contextlib
from collections.abc import Iterator
from typing import Any


class MismatchError(TypeError, ValueError):
    """Says where a value departs from its type, what was expected and what came."""

    def __init__(self, expected: object, got: str) -> None:
        super().__init__(expected, got)
        self.path: list[str] = []

    def __str__(self) -> str:
        where = "".join(self.path).lstrip(",. ")
        return f"{where}: expected {self.args[0]}, got {self.args[1]}."

    def at(self, step: str) -> "MismatchError":
        """Adds one step to the front of the path."""
        self.path.insert(0, step)
        return self


@contextlib.contextmanager
def inside(step: str) -> Iterator[None]:
    """Adds `step` to the path of a mismatch raised in the block."""
    try:
        yield
    except MismatchError as error:
        error.at(step)
        raise


def describe(value: Any) -> str:
    """Names a value briefly, without its contents."""
    if hasattr(value, "dtype") and getattr(value, "shape", None) is not None:
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"
