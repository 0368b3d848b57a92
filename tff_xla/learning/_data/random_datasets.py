"""Makes a population of the clients of a run, without freezing random draws."""

from typing import Any

import tff_xla
from tff_xla.data import _randomness


def read(given: Any) -> tff_xla.Population:
    """Returns the population, which itself reads random data sets for each call."""
    is_population = isinstance(given, tff_xla.Population)
    population = given if is_population else tff_xla.Population(given)
    _randomness.require_fixed_loads(population)
    return population
