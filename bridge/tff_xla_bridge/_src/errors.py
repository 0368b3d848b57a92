"""What goes wrong, here or in the worker, as the user sees it."""

from __future__ import annotations

import builtins
from typing import TypeVar

import tensorflow as tf

from tff_xla_bridge._src import wire

E = TypeVar("E", bound=Exception)


class FallbackWarning(UserWarning):
    """Says that a part of a computation is not compiled, why, and what to change.

    The answer is the same, but the call is slower.

    Examples:
        To make every such call an error:

        >>> import warnings
        >>> warnings.simplefilter("error", tff_xla_bridge.FallbackWarning)
    """

    __module__ = "tff_xla_bridge"  # A pickle then names the public module.


class NeedsNativeError(Exception):
    """The worker cannot run this call at all. The message is the cause."""


class EndlessError(NeedsNativeError):
    """A dataset is infinite, so only the code that reads it can cut it short."""

    def __init__(self) -> None:
        super().__init__("a dataset is infinite; end the input pipeline with `take`")


class CheckError(tf.errors.InvalidArgumentError, ValueError):
    """An assert has failed in a pass: in its pipeline, or its local computation."""

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle names TensorFlow's class, since this one is private."""
        return tf.errors.InvalidArgumentError, (self.node_def, self.op, self.message)


class RedrawsError(Exception):
    """A dataset gives other elements in each pass, and may be read more than once."""


class UnsplittableError(Exception):
    """The local computation with this key has to stay as the user wrote it."""


class _WorkerTraceback(Exception):
    """Shows where in the worker an error was raised."""


def from_worker(reply: wire.Message) -> Exception:
    """Returns the worker's error, as the nearest class that Python has."""
    if "NotImplementedError" in reply["types"]:
        return NeedsNativeError(reply["text"].rstrip("."))
    error = _instance(reply, Exception, RuntimeError)
    error.__cause__ = _WorkerTraceback("\n" + reply["traceback"])
    return error


def warning_from_worker(warning: wire.Message) -> Warning:
    """Returns one of the worker's warnings."""
    return _instance(warning, Warning, UserWarning)


def _instance(problem: wire.Message, base: type[E], default: type[E]) -> E:
    for name in problem["types"]:
        cls = getattr(builtins, name, base)
        # The Unicode errors cannot be made from a message alone.
        if cls is not base and issubclass(cls, base) and "Unicode" not in name:
            return cls(problem["text"])
    return default(problem["text"])
