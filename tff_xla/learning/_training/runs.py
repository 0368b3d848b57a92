"""What makes a run of the training loop the same as another."""

import math
import warnings
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._algorithms import sampling
from tff_xla.learning._data import client_ids, random_datasets
from tff_xla.learning._training import checkpoints, history


class Run:
    """Draws the cohorts of a run, and tells its checkpoints from another run's."""

    def __init__(self, process: Any, population: Any, size: Any, seed: int) -> None:
        population, self._random_data = random_datasets.read(population)
        size = _checks.count("cohort_size", len(population) if size is None else size)
        if size > len(population):
            raise ValueError(f"`cohort_size` is {size}, more than {population}.")
        self._process, self._population = process, population
        self._size, self._seed = size, seed
        self._settings = dict(getattr(process, "settings", {}))
        if (told := self._settings.get("population_size")) not in (
            None,
            len(population),
        ):
            raise ValueError(f"`population_size` is {told}, but this is {population}.")
        self._first_step = math.nan
        private = self._settings.get("noise_multiplier") is not None
        self._sampler = sampling.Sampler(len(population), size, seed, private)

    def initialize(self) -> Any:
        return self._sampler.start(self._process.initialize)

    def next(self, state: Any, number: int) -> Any:
        return self._sampler.run(
            number, lambda chosen: self._process.next(state, self._cohort(chosen))
        )

    def _cohort(self, chosen: np.ndarray) -> Any:
        ids = [self._population.ids[i] for i in chosen]
        if self._random_data is None:
            return self._population[ids]
        return tff_xla.Population({i: self._random_data[i] for i in ids})[:]

    def first(self, initial: Any) -> Any:
        """Runs the first round, and notes how far it moves the weights."""
        state, metrics = self.next(initial, 1)
        self._first_step = _distance(initial, state)
        return state, metrics

    def notes(self, history: history.History) -> dict[str, Any]:
        return {
            "run": self._identity(),
            "first_step": self._first_step,
            "poisson": self._sampler.poisson,
            "history": history,
        }

    def _identity(self) -> dict[str, Any]:
        ids = zlib.crc32(client_ids.tags(self._population.ids).tobytes())
        own = {
            "seed": self._seed,
            "cohort_size": self._size,
            "checksum of the ids": ids,
        }
        return self._settings | own

    def require_same(
        self, found: checkpoints.Checkpoint, initial: Any, rounds: int, where: Any
    ) -> None:
        """Refuses another run's checkpoint, or warns where it cannot be sure."""
        if "run" not in found.notes:
            raise ValueError(f"The checkpoint in {where} was not written by `train`.")
        identity, recorded = self._identity(), dict(found.notes["run"])
        declared = recorded.get("noise_multiplier") is not None
        if "poisson" not in found.notes and not declared:
            recorded.pop("noise_multiplier", None)  # A wrapper may have hidden it.
        for name, value in recorded.items():
            if identity.get(name) != value:
                raise ValueError(
                    f"The checkpoint in {where} is of another run: its {name} is "
                    f"{value!r}, not {identity.get(name)!r}. Use another directory."
                )
        if found.round > rounds:
            raise ValueError(
                f"The checkpoint in {where} is of round {found.round}, past the "
                f"{rounds} asked for. Ask for more, or use another directory."
            )
        # Functions cannot be compared, but what they do can. Devices round otherwise.
        self.first(initial)
        if found.notes.get("poisson", declared):
            self._sampler.poisson = True
        elif self._sampler.poisson:
            warnings.warn(
                f"The rounds in {where} had cohorts of a fixed size, so `epsilon` does "
                "not hold for them. Later ones use Poisson sampling. For a private "
                "run, start again in another directory.",
                stacklevel=3,
            )
        again, self._first_step = self._first_step, found.notes["first_step"]
        if not np.isclose(again, self._first_step, rtol=0.01, atol=0, equal_nan=True):
            warnings.warn(
                f"Resuming from {where}, but the first round now moves the weights by "
                f"{again:.4g} and then did by {self._first_step:.4g}. If the model, an "
                "optimizer, the aggregator or the data have changed, use another "
                "directory.",
                stacklevel=3,
            )


def _distance(before: Any, after: Any) -> float:
    """Returns how far the weights have moved; of another kind of state, all floats."""
    old, new = (jax.tree.leaves(getattr(s, "params", s)) for s in (before, after))
    squares = (
        np.sum(np.square(np.asarray(a, float) - np.asarray(b, float)))
        for a, b in zip(old, new, strict=True)
        if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)
    )
    return math.sqrt(sum(squares))
