"""Draws the cohorts of a run, in the way that its aggregator's state asks for."""

import functools
import math
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import ledger
from tff_xla.learning._aggregators.noise import Noise
from tff_xla.learning._algorithms import Process
from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import PyTree
from tff_xla.learning._training.history import Round
from tff_xla.learning._training.samplers import Sampler


class Drawn(NamedTuple):
    """The clients of one round."""

    ids: tuple[Any, ...]
    asked: int  # How many there were before some dropped out.
    credit: ledger.Draw | None  # What a private round may count on.


class Cohorts:
    """Each round's cohort follows from the seed, the state and the rounds so far."""

    def __init__(
        self,
        process: Any,
        population: tff_xla.Population,
        size: int | None,
        seed: int,
        sample: Sampler | None,
        dropout: float,
    ) -> None:
        settings = getattr(process, "settings", {})
        schedule = process._algorithm.schedule if isinstance(process, Process) else None
        self._scheduled = process.cohort_ids if schedule else None
        self._dropout = _checks.within("dropout", dropout, 0, 1)
        if sample is not None and size is not None:
            raise ValueError("Give either `sampler` or `cohort_size`, not both.")
        if schedule and (
            sample or dropout or size not in (None, len([*schedule(seed, 0)[0]]))
        ):
            raise ValueError(
                "The algorithm's schedule, such as FedBuff's clock, decides who takes "
                "part. So `train` takes no `sampler`, `dropout` or other `cohort_size`."
            )
        size = _checks.count("cohort_size", len(population) if size is None else size)
        if size > len(population):
            raise ValueError(f"`cohort_size` is {size}, more than {population}.")
        if (told := settings.get("population_size")) not in (None, len(population)):
            raise ValueError(f"`population_size` is {told}, but this is {population}.")
        self.population, self.seed, self.sample = population, seed, sample
        self._size = size
        self._order = functools.lru_cache(1)(self._permutation)

    @functools.cached_property
    def settings(self) -> dict[str, object]:
        """What a checkpoint must share with these cohorts, to be resumed."""
        return {
            "seed": self.seed,
            "cohort_size": self._size,
            "dropout": self._dropout or None,
            "sampler": True if self.sample else None,
            "checksum of the ids": client_ids.checksum(self.population.ids),
        }

    def reads(self, name: str) -> bool:
        """Tells whether there is a sampler that takes the `history`, or the `state`."""
        return self.sample is not None and name in self.sample.reads

    def follows_seed(self, number: int, noise: Sequence[Noise]) -> bool:
        """Tells whether the rounds after `number` go on in an order that has begun."""
        passes = (x.place % x.settings.period for x in noise if x.settings.period)
        return bool(self._scheduled and number) or any(passes)

    def draw(
        self,
        number: int,
        state: PyTree,
        noise: Sequence[Noise],
        past: Sequence[Round] = (),
    ) -> Drawn:
        """Returns the cohort of a round. `noise` is what `state` holds of that type."""
        if self._scheduled:
            return self._named(self._scheduled(state), number)
        if self.sample:
            if noise and self.sample.reads:
                raise ValueError(
                    f"`sampler` reads the `{min(self.sample.reads)}`, which can hold "
                    "what clients gave without noise. One client could then decide who "
                    "else takes part, and the private aggregator's ε would not hold. "
                    "Use `cohort_size`, or a sampler of the round and the generator."
                )
            rng = np.random.default_rng([self.seed, number])
            given = self.sample(number, rng, state, past)
            return self._named(self._sampled(given), number)
        seed, total, size = self.seed, len(self.population), self._size
        salted, releases = seed, 0
        if noise:  # No two private rounds may share a draw, even of different stages.
            self._check_sizes(noise)
            salted, releases = seed ^ int(noise[0].salt), int(noise[0].releases)
            # It is 0 unless the rounds were numbered anew, when a number may repeat.
            ahead = (releases + 1 - number) % 2**32
            seed = salted ^ ahead
        rng, rate, order, place = np.random.default_rng([seed, number]), 1.0, 0, 0
        if noise and (period := int(noise[0].settings.period)):
            place = int(noise[0].place) % period + 1
            positions, order = self._order(salted, (releases + 1 - place) // period)
            asked = positions[(place - 1) * size :][:size]
        else:
            if noise:
                rate = size / total
                size = rng.binomial(total, rate)
            asked = rng.choice(total, size, replace=False)
        chosen = np.sort(asked)[self._stays(seed, number, len(asked))].tolist()
        every = self.population.ids
        ids = every if len(chosen) == total else tuple(every[i] for i in chosen)
        if not noise:
            return Drawn(ids, len(asked), None)
        credit = ledger.Draw(ledger.hashed(ids), rate, np.uint32(order), place)
        return Drawn(ids, len(asked), credit)

    def _permutation(self, seed: int, epoch: int) -> tuple[np.ndarray, int]:
        """Returns the order of DP-FTRL's turns in one pass, and its checksum."""
        order = np.random.default_rng([seed, epoch, 2]).permutation(
            len(self.population)
        )
        source = np.array(
            [seed, epoch, self._size, self.settings["checksum of the ids"]]
        )
        return order, zlib.crc32(source.tobytes()) or 1

    def _stays(self, seed: int, number: int, count: int) -> np.ndarray:
        """Returns a mask of the clients that do not drop out of a round."""
        return np.random.default_rng([seed, number, 1]).random(count) >= self._dropout

    def _check_sizes(self, noise: Sequence[Noise]) -> None:
        size, total = self._size, len(self.population)
        for _, _, expected, period in (state.settings for state in noise):
            sizes = size, size * (1 - self._dropout)
            if expected and not any(
                math.isclose(expected, n, rel_tol=1e-6) for n in sizes
            ):
                raise ValueError(
                    f"The private aggregator's `cohort_size` is {expected:.7g}, but "
                    f"that of `train` is {size}, so its result would be "
                    f"{size / expected:.3g} times the mean. Give both the same number."
                )
            if int(period) * size > total:
                raise ValueError(
                    f"`private_ftrl` expects {period} rounds without a client taking "
                    f"part twice, but {total} clients do not fill as many cohorts of "
                    f"{size}. Give it the same sizes as `train`."
                )

    def _sampled(self, given: Any) -> Sequence[Hashable]:
        if isinstance(given, Iterator):
            given = list(given)
        flags = given.tolist() if hasattr(given, "tolist") else given
        is_list = type(flags) in (list, tuple) and flags
        if not is_list or {*map(type, flags)} - {bool, np.bool_}:
            return client_ids.listed(given)
        # A pandas mask may name the clients by its index, which `Population` reads.
        if len(flags) != len(self.population) and not hasattr(given, "iloc"):
            raise ValueError(
                f"`sampler` gave a mask of {len(flags)} for {self.population}."
            )
        return self.population[given if hasattr(given, "iloc") else list(flags)].ids

    def _named(self, ids: Sequence[Hashable], number: int) -> Drawn:
        if unknown := [i for i in ids if i not in self._known]:
            raise ValueError(
                f"The cohort of round {number} has the id {unknown[0]!r}, which is not "
                f"in the population. Its ids are like {self.population.ids[0]!r}."
            )
        stays = np.flatnonzero(self._stays(self.seed, number, len(ids))).tolist()
        return Drawn(tuple(ids[i] for i in stays), len(ids), None)

    @functools.cached_property
    def _known(self) -> frozenset[Hashable]:
        return frozenset(self.population.ids)
