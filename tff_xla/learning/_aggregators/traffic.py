"""Counts the bytes of a client's update, through whatever wraps a `quantize`."""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import federated_language as fl

_sizes = contextvars.ContextVar[list[int]]("sizes")


def _tensors(type_spec: fl.Type) -> list[fl.TensorType]:
    type_spec = getattr(type_spec, "member", type_spec)
    if isinstance(type_spec, fl.TensorType):
        return [type_spec]
    return [tensor for field in type_spec for tensor in _tensors(field)]


def bytes_of(value: fl.Value) -> int:
    """Returns the size of one client's part of a value."""
    tensors = _tensors(value.type_signature)
    return sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors)


@contextlib.contextmanager
def measuring(updates: fl.Value) -> Iterator[list[int]]:
    """Yields a list, whose last item is the size in which the updates are sent."""
    token = _sizes.set([bytes_of(updates)])
    try:
        yield _sizes.get()
    finally:
        _sizes.reset(token)


def note_quantized(updates: fl.Value, bits: int) -> None:
    """Notes that an array is sent as its two extremes, and some bits for each value."""
    sizes = (
        math.ceil(math.prod(t.shape) * bits / 8) + 2 * t.dtype.itemsize
        for t in _tensors(updates.type_signature)
    )
    _sizes.get([]).append(sum(sizes))
