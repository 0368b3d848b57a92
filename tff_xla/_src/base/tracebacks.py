"""Finds the user's own line, for warnings and for checks that fail without a trace."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence

import federated_language as fl
import jax
from jax.extend import core

from tff_xla._src.base import compat

_LIBRARIES = (
    compat.SOURCE,
    os.path.dirname(jax.__path__[0]),  # All that is installed beside JAX.
    os.path.dirname(os.__file__),
    "<frozen",
)
_MARK = "\n  File "


def stacklevel() -> int:
    """Returns the level at which the caller's warning names the user's call."""
    frames = traceback.walk_stack(sys._getframe(1))
    skipped = (os.path.dirname(compat.SOURCE) + os.sep, os.path.dirname(fl.__file__))
    return 1 + _count_inside(skipped, [frame.f_code.co_filename for frame, _ in frames])


def of_error(error: Exception) -> str:
    """Returns the message for an error that tracing found for only some sizes."""
    return f"{type(error).__name__}: {error}{line_of(error)}"


def line_of(error: Exception) -> str:
    """Returns the user's line that led to an error, to end a message with, if any."""
    steps = reversed(list(traceback.walk_tb(error.__traceback__)))
    return _users_line([(frame.f_code.co_filename, n) for frame, n in steps])


def current_line() -> str:
    """Returns the user's line that is running, to end a message with, if any."""
    frames = traceback.walk_stack(sys._getframe(1))
    return _users_line([(frame.f_code.co_filename, n) for frame, n in frames])


def of_check(eqn: core.JaxprEqn) -> str:
    """Returns the message of a check, with the user's line that made it."""
    if _MARK in (message := eqn.params["message"]):
        return message
    frames = compat.frames_of(eqn)
    while frames and not frames[-1][0].startswith(compat.SOURCE):
        frames.pop()  # It led to the call of the computation.
    return message + _users_line(frames)


def _users_line(frames: Sequence[tuple[str, int]]) -> str:
    own = frames[_count_inside(_LIBRARIES, (file for file, _ in frames)) :]
    return '{}"{}", line {}'.format(_MARK, *own[0]) if own else ""


def _count_inside(libraries: tuple[str, ...], files: Iterable[str]) -> int:
    """Counts the files before the first that belongs to none of `libraries`."""
    return [*(file.startswith(libraries) for file in files), False].index(False)
