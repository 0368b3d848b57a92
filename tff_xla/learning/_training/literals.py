"""Writes Python's plain values as JSON, so that they are read back as they were."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_AS_THEY_ARE = {type(None), bool, int, float, str}
# An object in JSON has one key, the name of a type, and what that type is made from.
_MAKERS: dict[str, Any] = {
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "bytes": bytes.fromhex,
    "complex": complex,
}


def encoded(value: Any) -> Any:
    """Returns what `json.dumps` takes. Arrays become lists."""
    if type(value) in _AS_THEY_ARE:
        return value
    if hasattr(value, "__array__"):
        plain = np.asarray(value).tolist()
        if type(plain) is not type(value):
            return encoded(plain)
    match value:
        case list():
            is_flat = _AS_THEY_ARE.issuperset(map(type, value))
            return value if is_flat else [encoded(x) for x in value]
        case Mapping():
            return {"dict": [[encoded(k), encoded(x)] for k, x in value.items()]}
        case tuple():
            return {"tuple": encoded(list(value))}
        case set() | frozenset():
            return {"set": sorted(map(encoded, value), key=repr)}
        case bytes():
            return {"bytes": value.hex()}
        case complex():
            return {"complex": str(value)}
        case str() | int() | float():  # Such as the member of an enum.
            return value
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def decoded(value: Any) -> Any:
    """Undoes `encoded`."""
    if isinstance(value, list):
        return (
            value
            if _AS_THEY_ARE.issuperset(map(type, value))
            else [*map(decoded, value)]
        )
    if isinstance(value, dict):
        [(kind, parts)] = value.items()
        return _MAKERS[kind](decoded(parts))
    return value


def checked(what: str, values: Mapping[Any, Any]) -> None:
    """Names the entry of a dict that cannot be written, if there is one."""
    for name, value in values.items():
        try:
            encoded(value)
        except TypeError as error:
            raise TypeError(
                f"The {what} {name!r} is not plain, and {error}. Give it as numbers, "
                "strings or arrays, or in lists, tuples or dicts of them."
            ) from None
