"""Refuses random augmentation where only one draw of it would be kept."""

from collections.abc import Callable
from typing import Any

from tff_xla import Population
from tff_xla._src.base.types import PyTree
from tff_xla._src.runtime.client_data import random_data, store

_REMEDY = (
    "Augment in the loss, with its `key`, or give each client a data set, which is "
    "read anew in each round."
)


def require_fixed_columns(columns: PyTree) -> None:
    """Refuses a column that is a random data set."""
    if random_data.any_random(random_data.datasets_in(columns)):
        raise ValueError(
            "This data set is random, but would be read once, so every round would "
            f"have the same draws. {_REMEDY} To keep one draw, pass it as an array."
        )


def require_fixed(name: str, make: Callable[[], PyTree]) -> None:
    """Refuses a user's function, which `make` calls on the same data each time."""
    if random_data.varies(make):
        raise ValueError(
            f"`{name}` gives other results each time, but one draw of them would be "
            f"kept. {_REMEDY} To keep one draw, seed it from the function's arguments."
        )


def for_a_run(given: Any) -> Population:
    """Makes a population of `given`, and refuses a loader that draws its arrays."""
    population = given if isinstance(given, Population) else Population(given)
    held = population._store
    if (
        isinstance(held, store.Loaded)
        and held.ids
        and not isinstance(held.client(0), random_data.Source)
    ):
        require_fixed("load", lambda: held.load(held.ids[0]))
    return population
