"""The format of the messages between the bridge and the worker.

Each distribution holds a copy of this file, which a test keeps equal: a link would not
survive every checkout. So it needs only NumPy and Python 3.9.

A message is JSON in which NumPy arrays may stand. On the wire it is the size of the
JSON, the JSON with each array's dtype and shape, and then the arrays' bytes.
"""

from __future__ import annotations

import io
import itertools
import json
import math
import operator
import struct
from collections.abc import Iterable
from typing import IO, Any, Union

import numpy as np

# The worker's first line. Change the number with any change to a message.
GREETING = b"tff_xla worker, protocol 5\n"
# A graph whose `type_url` starts so is for the bridge to run. The rest of it says why,
# unless that is no fallback.
KEPT = "tff_xla_bridge/kept/"

Message = dict[str, Any]
# A flat value in a message: a tensor, a sequence, or one of them for each client.
Value = Union[np.ndarray, Message]  # noqa: UP007, RUF100

_SIZE = struct.Struct("<Q")
_ARRAY = "$array"
_LARGEST_JSON = 2**30


class CorruptError(ValueError):
    """What came is not a message, so the start of the next is unknown too."""


def send(stream: IO[bytes], message: Message) -> None:
    """Writes a message. Strings are arrays of `bytes` objects."""
    buffers: list[Any] = []

    def describe(array: np.ndarray) -> Message:
        if array.dtype == object:
            items = list(array.flat)
            buffers.extend([np.array(list(map(len, items)), np.int64), b"".join(items)])
        else:
            buffers.append(_bytes_of(np.ascontiguousarray(array)))
        return {_ARRAY: [array.dtype.type.__name__.rstrip("_"), array.shape]}

    header = json.dumps(message, default=describe).encode()
    stream.write(_SIZE.pack(len(header)) + header)
    stream.writelines(buffers)
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    """Reads a message, or raises `EOFError` or `CorruptError`."""

    def read(shape: list[int], dtype: str | type) -> np.ndarray:
        array = np.empty(shape, dtype)
        if stream.readinto(_bytes_of(array)) != array.nbytes:  # type: ignore[attr-defined]
            raise EOFError("The other process has closed the pipe.")
        return array

    def restore(value: Message) -> Value:
        if _ARRAY not in value:
            return value
        dtype, shape = value[_ARRAY]
        if dtype != "object":
            if np.dtype(dtype).kind not in "biufc" and dtype != "bfloat16":
                raise TypeError(f"no tensor has the dtype {dtype}")
            return read(shape, dtype)
        sizes = read([math.prod(map(operator.index, shape))], np.int64).tolist()
        if min(sizes, default=0) < 0:
            raise ValueError("a string has a negative length")
        text = io.BytesIO(read([sum(sizes)], np.uint8).tobytes())
        return np.array(list(map(text.read, sizes)), object).reshape(shape)

    [size] = _SIZE.unpack(read([_SIZE.size], np.uint8).tobytes())
    try:
        if size > _LARGEST_JSON:
            raise ValueError(f"it declares {size:,} bytes of JSON")
        message = json.loads(read([size], np.uint8).tobytes(), object_hook=restore)
        if not isinstance(message, dict) or "kind" not in message:
            raise ValueError("it has no kind")
    except MemoryError as error:
        raise CorruptError(f"A message is corrupt or too large: {error}.") from None
    except (RecursionError, SyntaxError, TypeError, ValueError) as error:
        raise CorruptError(f"A message is corrupt: {error}.") from None
    return message


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def to_runs(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Stacks each run of neighbours that have the same shape.

    A few large arrays cross the pipe faster than many small ones.
    """
    return [np.stack(list(run)) for _, run in itertools.groupby(arrays, np.shape)]


def from_runs(runs: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Lists the arrays in `runs`, as views."""
    return [run[i, ...] for run in runs for i in range(len(run))]
