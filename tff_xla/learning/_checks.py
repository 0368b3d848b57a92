"""Refuses settings that would give a wrong number rather than an error."""

import math
import numbers


def count(name: str, value: object, least: int = 1) -> int:
    """Returns `value`, which must be an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer from {least} on, got {value!r}.")
    return int(value)


def within(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    """Returns `value`, which must be at least `low` and below `high`."""
    if not low <= value < high:
        raise ValueError(f"`{name}` must be in [{low}, {high}), got {value!r}.")
    return float(value)


def positive(name: str, value: float) -> float:
    """Returns `value`, which must be finite and above 0."""
    if not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    return float(value)


def seed(value: object) -> int:
    """Returns `value`, which must fit 32 bits."""
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
        raise ValueError(f"`seed` must be an integer in [0, 2**32), got {value!r}.")
    return int(value)
