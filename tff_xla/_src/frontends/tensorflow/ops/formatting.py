"""Ops between numbers and the text or the bytes that stand for them."""

import base64
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from tff_xla._src.frontends.tensorflow.graph import Node, numpy_rule
from tff_xla._src.frontends.tensorflow.strings.string_tensors import each

_LITTLE_ENDIAN = {"little_endian": True}
_INTEGER = re.compile(rb"\s*-?\d+\s*")
_DECIMAL = re.compile(rb"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)\s*", re.I)
_HEXADECIMAL = re.compile(rb"\s*[+-]?0x[\da-f]+\s*", re.I)


@numpy_rule(
    "AsString",
    defaults={
        "precision": -1,
        "scientific": False,
        "shortest": False,
        "width": -1,
        "fill": "",
    },
)
def _as_string(node: Node, x: np.ndarray) -> np.ndarray:
    if x.dtype == bool:
        return each(lambda flag: b"true" if flag else b"false", x)
    if x.dtype == object:
        return each(lambda text: text.rjust(node["width"]), x)
    spec = "%" + node["fill"] + (str(node["width"]) if node["width"] >= 0 else "")
    if x.dtype.kind in "iu":
        return each(lambda n: (f"{spec}d" % n).encode(), x)
    spec += f".{node['precision']}" if node["precision"] >= 0 else ""
    spec += "g" if node["shortest"] else "e" if node["scientific"] else "f"
    if x.dtype.kind == "c":
        return each(lambda z: f"({spec % z.real},{spec % z.imag})".encode(), x)
    return each(lambda number: (spec % float(number)).encode(), x)


@numpy_rule("StringToNumber", defaults={"out_type": np.dtype(np.float32)})
def _to_number(node: Node, x: np.ndarray) -> np.ndarray:
    dtype = node["out_type"]

    def parse(text: bytes) -> float:
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            if _INTEGER.fullmatch(text) and limits.min <= int(text) <= limits.max:
                return int(text)
        elif _DECIMAL.fullmatch(text):
            return float(text)
        elif _HEXADECIMAL.fullmatch(text):
            return float.fromhex(text.decode())
        raise ValueError(f"StringToNumberOp could not correctly convert {text!r}.")

    with np.errstate(over="ignore"):
        return each(parse, x, dtype=dtype)


def _show_element(x: Any, dtype: np.dtype) -> bytes:
    if dtype.kind == "O":
        escaped = x.decode(errors="surrogateescape").translate(_ESCAPES)
        return b'"%s"' % escaped.encode(errors="surrogateescape")
    if dtype.kind in "biu":
        return b"%d" % x
    if dtype.kind == "c":
        raise NotImplementedError("StringFormat does not support complex numbers.")
    # The shorter precision is used if it gives the same number back.
    short, full = (15, 17) if dtype == np.float64 else (6, 9)
    number = float(x)
    back = jnp.promote_types(dtype, np.float32).type(f"{number:.{short}g}")
    return b"%.*g" % (short if back == number else full, number)


_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(raw): "\\" + letter
    for raw, letter in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)
}


def _show(x: np.ndarray, edge: int, depth: int = 0) -> bytes:
    """Prints like NumPy, with `edge` elements at both ends of each axis."""
    if x.ndim == 0:
        return _show_element(x[()], x.dtype)
    elide = edge >= 0 and len(x) > 2 * edge
    shown = [*range(edge), *range(len(x) - edge, len(x))] if elide else range(len(x))
    parts = [_show(x[i, ...], edge, depth + 1) for i in shown]
    if elide:
        parts.insert(edge, b"...")
    gap = b"\n" * (x.ndim - 1) + b" " * (depth + 1) if x.ndim > 1 else b" "
    return b"[%s]" % gap.join(parts)


@numpy_rule(
    "StringFormat", defaults={"template": "%s", "placeholder": "%s", "summarize": 3}
)
def _format(node: Node, *inputs: np.ndarray) -> bytes:
    first, *rest = node.binary("template").split(node.binary("placeholder"))
    shown = (_show(x, node["summarize"]) for x in inputs)
    return first + b"".join(x + after for x, after in zip(shown, rest, strict=True))


def _decode(node: Node, x: np.ndarray, length: int) -> np.ndarray:
    dtype = node["out_type"]
    if length % dtype.itemsize:
        raise ValueError(f"The length {length} is not a multiple of {dtype.itemsize}.")
    data = b"".join(text[:length].ljust(length, b"\0") for text in x.flat)
    numbers = np.frombuffer(data, dtype).reshape(*x.shape, length // dtype.itemsize)
    return numbers if node["little_endian"] else numbers.byteswap()


@numpy_rule("DecodeRaw", defaults=_LITTLE_ENDIAN)
def _decode_raw(node: Node, x: np.ndarray) -> np.ndarray:
    if len(lengths := set(map(len, x.flat))) > 1:
        raise ValueError("DecodeRaw requires input strings to all be the same size.")
    return _decode(node, x, max(lengths, default=0))


@numpy_rule("DecodePaddedRaw", defaults=_LITTLE_ENDIAN)
def _decode_padded_raw(node: Node, x: np.ndarray, length: np.ndarray) -> np.ndarray:
    return _decode(node, x, int(length))


@numpy_rule("EncodeBase64", defaults={"pad": False})
def _encode_base64(node: Node, x: np.ndarray) -> np.ndarray:
    unwanted = b"" if node["pad"] else b"="
    return each(lambda text: base64.urlsafe_b64encode(text).rstrip(unwanted), x)


@numpy_rule("DecodeBase64")
def _decode_base64(node: Node, x: np.ndarray) -> np.ndarray:
    def decode(text: bytes) -> bytes:
        if not re.fullmatch(rb"[\w-]*={0,2}", text):
            raise ValueError("Invalid character found in base64.")
        return base64.urlsafe_b64decode(text + b"==")

    return each(decode, x)
