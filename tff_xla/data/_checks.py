"""Checks the counts and the clients' ids that users pass, here and in `learning`."""

import math
import numbers
from collections.abc import Hashable, Iterable

import numpy as np


def count(name: str, value: object, least: int = 1) -> int:
    """Returns `value`, which must be an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer from {least} on, got {value!r}.")
    return int(value)


def positive(name: str, value: float) -> float:
    """Returns `value`, which must be finite and above 0."""
    if not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    return float(value)


def plain(client: object) -> Hashable:
    """Returns an id as a Python literal. Ids that are equal give the same one."""
    if type(client) in (int, str, bytes):  # The usual case comes first, for speed.
        return client
    if isinstance(client, np.generic):
        client = client.item()
    if isinstance(client, tuple):
        return tuple(map(plain, client))
    if isinstance(client, int) or (isinstance(client, float) and client.is_integer()):
        return int(client)
    if type(client) in (str, bytes):
        return client
    raise TypeError(
        "A client's id must be a string, bytes, an integer or a tuple of those, got "
        f"{client!r}."
    )


def listed(ids: Iterable[object]) -> list[Hashable]:
    """Returns the plain ids of a list or an array."""
    if isinstance(ids, str | bytes) or not np.iterable(ids):
        raise TypeError(f"Expected a list of ids, such as [{ids!r}].")
    return list(map(plain, ids.tolist() if hasattr(ids, "tolist") else ids))
