"""Counts the bytes of a client's update, through whatever wraps a `quantize`."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import federated_language as fl


class Encoding(NamedTuple):
    """The form in which an update is sent."""

    tensors: list[fl.TensorType]
    bits: int | None = (
        None  # If given, an array is its two extremes and these for each.
    )

    def size(self, counts: Sequence[Any] | None = None) -> Any:
        """Returns the bytes of so many values of each array, by default of all."""
        if counts is None:
            counts = [math.prod(t.shape) for t in self.tensors]
        pairs = zip(counts, (t.dtype.itemsize for t in self.tensors), strict=True)
        if self.bits is None:
            return sum(count * width for count, width in pairs)
        return sum((n * self.bits + 7) // 8 + (n > 0) * 2 * width for n, width in pairs)


_encodings = contextvars.ContextVar[list[Encoding]]("encodings")


def tensors_of(value: fl.Value) -> list[fl.TensorType]:
    """Lists the types of the arrays in a value."""
    return _tensors(value.type_signature)


def _tensors(type_spec: fl.Type) -> list[fl.TensorType]:
    type_spec = getattr(type_spec, "member", type_spec)
    if isinstance(type_spec, fl.TensorType):
        return [type_spec]
    return [tensor for field in type_spec for tensor in _tensors(field)]


def bytes_of(value: fl.Value) -> int:
    """Returns the size of one client's part of a value."""
    return Encoding(tensors_of(value)).size()


@contextlib.contextmanager
def measuring(updates: fl.Value) -> Iterator[list[Encoding]]:
    """Yields a list, whose last item is the form in which the updates are sent."""
    token = _encodings.set([Encoding(tensors_of(updates))])
    try:
        yield _encodings.get()
    finally:
        _encodings.reset(token)


def note_quantized(updates: fl.Value, bits: int) -> None:
    """Notes that an array is sent as its two extremes, and some bits for each value."""
    _encodings.get([]).append(Encoding(tensors_of(updates), bits))
