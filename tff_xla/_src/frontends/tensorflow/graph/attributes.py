"""Decodes the attributes of nodes: numbers, dtypes, shapes and tensors."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src.base.types import DType

STRING = np.dtype(object)
HANDLE = np.dtype("V1")  # Resources and variants: variables, lists, datasets...

_DTYPES: dict[int, DType] = {
    1: np.float32,
    2: np.float64,
    3: np.int32,
    4: np.uint8,
    5: np.int16,
    6: np.int8,
    7: STRING,
    8: np.complex64,
    9: np.int64,
    10: np.bool_,
    14: jnp.bfloat16,
    17: np.uint16,
    18: np.complex128,
    19: np.float16,
    20: HANDLE,
    21: HANDLE,
    22: np.uint32,
    23: np.uint64,
}
_REFERENCE = 100  # Added to the code of a dtype for a TensorFlow 1 reference to it.


def dtype(code: int) -> np.dtype:
    """Returns the NumPy dtype for a `DataType`."""
    if code % _REFERENCE not in _DTYPES:
        raise NotImplementedError(f"TensorFlow's DataType {code} is not supported.")
    return np.dtype(_DTYPES[code % _REFERENCE])


def shape(proto: Any) -> tuple[int | None, ...] | None:
    """Returns a shape, with `None` for an unknown size or rank."""
    if proto.unknown_rank:
        return None
    return tuple(None if dim.size < 0 else dim.size for dim in proto.dim)


def declared_bytes(value: Any) -> int:
    """Returns the size of the tensors in an `AttrValue`, without making them."""
    return sum(
        abs(math.prod(dim.size for dim in x.shape.dim))
        * np.dtype(_DTYPES.get(x.dtype, np.uint8)).itemsize
        for x in (value.tensor, *value.list.tensor)
    )


def tensor(proto: Any) -> np.ndarray:
    """Returns the value of a `TensorProto`, which must not be written to."""
    kind, sizes = dtype(proto.dtype), [dim.size for dim in proto.shape.dim]
    if kind == HANDLE:
        raise NotImplementedError("Constants of dtype variant are not supported.")
    count = math.prod(sizes)
    if min(sizes, default=0) < 0:
        raise ValueError(f"A constant has the impossible shape {sizes}.")
    if proto.content and kind != STRING:
        if len(proto.content) != count * kind.itemsize:
            raise ValueError(
                f"A constant of {kind}{sizes} is corrupt: "
                f"it has {len(proto.content)} bytes."
            )
        return np.frombuffer(proto.content, kind).reshape(sizes)
    values = _listed_values(proto, kind, count)
    if len(values) > count > 0:
        raise ValueError(
            f"A constant of {kind}{sizes} is corrupt: it has {len(values)} values."
        )
    if len(values) == 0 or count == 0:
        values = np.full(1, b"" if kind == STRING else 0, kind)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), sizes)
    whole = np.empty(count, kind)  # The last value stands for all that follow.
    whole[: len(values)], whole[len(values) :] = values, values[-1:]
    return whole.reshape(sizes)


def _listed_values(proto: Any, kind: np.dtype, count: int) -> np.ndarray:
    if kind == STRING:
        return np.array(_strings(proto.content, count) or list(proto.string), object)
    if kind in (np.float16, jnp.bfloat16):
        return np.array(proto.half, np.int32).astype(np.uint16).view(kind)
    if kind.kind == "c":
        return np.array(getattr(proto, kind.name), np.finfo(kind).dtype).view(kind)
    return np.array(getattr(proto, kind.name, proto.int32)).astype(kind)


def _strings(content: bytes, count: int) -> list[bytes]:
    """Unpacks `count` lengths, each a varint, and then as many strings."""
    lengths: list[int] = []
    position = length = shift = 0
    while len(lengths) < count and position < len(content):
        byte, position = content[position], position + 1
        length, shift = length | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            lengths.append(length)
            length = shift = 0
    if content and (len(lengths) < count or position + sum(lengths) != len(content)):
        raise ValueError("A constant of strings is corrupt.")
    return [content[position : (position := position + n)] for n in lengths]


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": lambda text: text.decode(errors="surrogateescape"),
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype,
    "shape": shape,
    "tensor": tensor,
    "func": lambda callee: callee.name,
}


def decode(value: Any) -> Any:
    """Returns an `AttrValue` as a Python value; a list becomes a tuple."""
    for field, content in value.ListFields():
        if field.name != "list":
            return _DECODERS[field.name](content)
        for item_field, items in content.ListFields():
            return tuple(map(_DECODERS[item_field.name], items))
    return ()


def function_names(value: Any) -> list[str]:
    """Lists the functions that an `AttrValue` names."""
    if value.HasField("func"):
        return [value.func.name]
    return [callee.name for callee in value.list.func]
