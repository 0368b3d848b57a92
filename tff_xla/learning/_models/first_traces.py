"""Notices that a function has changed before a computation is defined from it.

`tff_xla.capture` cannot see all that a function reads, such as `os.environ`, but a
trace does. A polymorphic computation traces its first type again whenever it meets a
new type, and raises if the trace differs. To trigger that check, this adds a `marker`
argument and gives it a new size each time.
"""

import itertools
from collections.abc import Callable

import federated_language as fl
import jax
import numpy as np

import tff_xla
from tff_xla.learning._federated import PyTree


class FirstTrace:
    """Traces `fn` for arguments of these types, and raises what that raises."""

    def __init__(self, fn: Callable[..., PyTree], *types: fl.Type) -> None:
        self._types, self._sizes = types, itertools.count()

        def traced(marker: jax.Array, *args: PyTree) -> PyTree:
            return () if marker.size else fn(*args)  # Only the first type runs `fn`.

        self._computation = tff_xla.computation(traced)
        self._meet_another_type()

    def require_unchanged(self, subject: str, owner: str) -> None:
        """Raises unless the function still gives the same operations and constants."""
        try:
            self._meet_another_type()
        except ValueError as error:
            raise ValueError(
                f"{subject} has changed since the {owner} was made: it no longer gives "
                "the same operations and constants. It reads something that is now "
                "different, such as a variable of a library, `os.environ` or a file. "
                f"Make the {owner} after the change, or read the value into a variable "
                "first. For random numbers, use the JAX `key`."
            ) from error

    def _meet_another_type(self) -> None:
        marker = fl.TensorType(np.int32, [next(self._sizes)])
        arguments = fl.StructType([marker, *self._types])
        self._computation.fn_for_argument_type(arguments, unpack=True)

    def __deepcopy__(self, memo: object) -> "FirstTrace":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """A pickle has `None` in its place: another process traces differently."""
        return type(None), ()
