"""Refuses settings that would give a wrong number rather than an error."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from tff_xla.data._checks import count as count
from tff_xla.data._checks import positive as positive

PICKLE_FORMAT = 3  # The formats 1 and 2 carried no number.


def pickle_format(number: int) -> None:
    """Refuses a pickle that a later release wrote."""
    if number > PICKLE_FORMAT:
        raise ValueError(
            f"The pickle has the format {number}, and this tff_xla reads those up to "
            f"{PICKLE_FORMAT}. Upgrade tff_xla."
        )


def within(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    """Returns `value`, which must be at least `low` and below `high`."""
    if not low <= value < high:
        raise ValueError(f"`{name}` must be in [{low}, {high}), got {value!r}.")
    return float(value)


def seed(value: object) -> int:
    """Returns `value`, which must fit 32 bits."""
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**32:
        raise ValueError(f"`seed` must be an integer in [0, 2**32), got {value!r}.")
    return int(value)


def conformed(name: str, given: Any, like: Any) -> Any:
    """Returns a pytree in the dtypes of `like`, or says how its form differs."""
    found, wanted = (
        {
            jax.tree_util.keystr(path): jnp.shape(x)
            for path, x in jax.tree.leaves_with_path(t)
        }
        for t in (given, like)
    )
    for path in wanted | found:
        if found.get(path) != wanted.get(path):
            has, needs = (
                f"the shape {shapes[path]}" if path in shapes else "nothing"
                for shapes in (found, wanted)
            )
            raise ValueError(
                f"{_at(path, name)} has {has}, where it must have {needs}."
            )
    by_path = {jax.tree_util.keystr(p): x for p, x in jax.tree.leaves_with_path(given)}

    def cast(path: Any, old: jax.Array) -> jax.Array:
        new = jnp.asarray(by_path[place := jax.tree_util.keystr(path)])
        if jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(
            old.dtype, jnp.inexact
        ):
            raise TypeError(
                f"{_at(place, name)} is {new.dtype}, which {old.dtype} cannot hold. "
                "Start it as a float."
            )
        return new if new.dtype == old.dtype else new.astype(old.dtype)

    return jax.tree.map_with_path(cast, like)


def _at(path: str, name: str) -> str:
    return f"At `{path}`, {name}" if path else name[0].upper() + name[1:]
