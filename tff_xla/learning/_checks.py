"""Refuses settings that would give a wrong number rather than an error."""

import inspect
import math
import numbers
from typing import Any


def count(name: str, value: Any, least: int = 1) -> int:
    """Returns `value`, which must be an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be an integer from {least} on, got {value!r}.")
    return int(value)


def within(name: str, value: Any, low: float = 0, high: float = math.inf) -> float:
    """Returns `value`, which must be at least `low` and below `high`."""
    if not low <= value < high:
        raise ValueError(f"`{name}` must be in [{low}, {high}), got {value!r}.")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Returns `value`, which must be finite and above 0."""
    if not 0 < value < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, got {value!r}.")
    return float(value)


def optimizer(name: str, value: Any) -> Any:
    """Returns `value`, which must be an optax optimizer."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"`{name}` must be an optimizer, such as `optax.sgd(0.1)`, got {value!r}."
        )
    return value


def takes_round(value: Any) -> bool:
    """Tells a function of the round from `optax.sgd`, which would take it as a rate."""
    if not callable(value):
        return False
    return [*inspect.signature(value).parameters][:1] != ["learning_rate"]


def seed(value: Any) -> int:
    """Returns `value`, which must fit 32 bits."""
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
        raise ValueError(f"`seed` must be an integer in [0, 2**32), got {value!r}.")
    return int(value)
