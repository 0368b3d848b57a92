"""Puts the user's line into the message of a check, which fails without a traceback."""

import os
import traceback
from collections.abc import Iterable

import jax
from jax.extend import core

from tff_xla._src import errors

_PACKAGE = os.path.dirname(errors.__file__)
_LIBRARIES = (_PACKAGE, os.path.dirname(jax.__path__[0]), os.path.dirname(os.__file__))
_MARK = "\n  File "


def of_error(error: Exception) -> str:
    """Returns the message for an error that tracing found for only some sizes."""
    steps = reversed(list(traceback.walk_tb(error.__traceback__)))
    line = _first((frame.f_code.co_filename, number) for frame, number in steps)
    return f"{type(error).__name__}: {error}{line}"


def of_check(eqn: core.JaxprEqn) -> str:
    """Returns the message of a check, with the line of a leaf that made it."""
    message, stack = eqn.params["message"], eqn.source_info.traceback
    if stack is None or _MARK in message:
        return message
    frames = [(frame.file_name, frame.line_num) for frame in stack.frames]
    while frames and not frames[-1][0].startswith(_PACKAGE):
        frames.pop()  # It led to the call of the computation.
    return message + _first(frames)


def _first(frames: Iterable[tuple[str, int]]) -> str:
    own = (f for f in frames if not f[0].startswith((*_LIBRARIES, "<frozen")))
    return next((f'{_MARK}"{file}", line {number}' for file, number in own), "")
