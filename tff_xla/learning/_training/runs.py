"""One run of `train`: its cohorts, and how it tells its checkpoints from another's."""

import functools
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._aggregators import accounting, mechanisms
from tff_xla.learning._algorithms import Process, State, buffered, sampling
from tff_xla.learning._data import client_ids, random_datasets
from tff_xla.learning._data.client_ids import Cohort, CohortLike
from tff_xla.learning._federated import PyTree, T
from tff_xla.learning._training.checkpoints import Checkpoint
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.history import History

_OPTIONAL = ("dropout", "sampler", "steps")  # Settings that are noted only if used.
_FLAGS = {bool, np.bool_}

Metrics = Mapping[str, PyTree]
Sample = Callable[[int, np.random.Generator], Iterable[object]]


class IterativeProcess(Protocol[T]):
    """What `train` needs of a process whose states have the type `T`."""

    def initialize(self, seed: int, /) -> T: ...
    def next(self, state: T, cohort: Cohort, /) -> tuple[T, Metrics]: ...


class Traffic(NamedTuple):
    """Who took part in a round, and the bytes each way."""

    cohort: tuple[Any, ...] | None
    down: int | None
    up: int | None


class Run(Generic[T]):
    """Draws the cohorts of a run, and tells its checkpoints from another run's."""

    def __init__(
        self,
        process: IterativeProcess[T],
        clients: CohortLike,
        size: int | None,
        seed: int,
        sample: Sample | None,
        dropout: float,
    ) -> None:
        population, self._random_data = random_datasets.read(clients)
        self._sample, self._dropout = sample, _checks.within("dropout", dropout, 0, 1)
        self._choose = (
            process.cohort_ids if isinstance(process, buffered.Buffered) else None
        )
        self._settings = dict(getattr(process, "settings", {}))
        if sample is not None and size is not None:
            raise ValueError("Give either `sampler` or `cohort_size`, not both.")
        if self._choose and (
            sample or dropout or size not in (None, self._settings["buffer_size"])
        ):
            raise ValueError(
                "FedBuff's clock decides who takes part, so `train` takes no "
                "`sampler`, `dropout` or other `cohort_size` for it."
            )
        size = _checks.count("cohort_size", len(population) if size is None else size)
        if size > len(population):
            raise ValueError(f"`cohort_size` is {size}, more than {population}.")
        self._process, self._population = process, population
        self._size, self._seed = size, seed
        told = self._settings.get("population_size")
        if told not in (None, len(population)):
            raise ValueError(f"`population_size` is {told}, but this is {population}.")
        self._first_step = math.nan
        private = self._settings.get("noise_multiplier") is not None
        self._sampler = sampling.Sampler(len(population), size, seed, private, dropout)
        self._spent: Callable[[int], float] | None = None

    def initialize(self) -> T:
        if self._sample is None:
            return self._sampler.start(self._process.initialize)
        found: list[mechanisms.Mechanism] = []
        with mechanisms.listening(found.append):
            state = self._process.initialize(self._seed)
        if found or self._sampler.poisson:
            warnings.warn(
                "The aggregator is private, but `epsilon` holds only for the cohorts "
                "that `train` draws itself, not for those of a `sampler`.",
                stacklevel=3,
            )
        return state

    def next(self, state: T, number: int) -> tuple[T, Metrics, Traffic]:
        every = self._population.ids

        def drawn(chosen: np.ndarray, asked: int) -> tuple[T, Metrics, Traffic]:
            ids = (
                every if len(chosen) == len(every) else tuple(every[i] for i in chosen)
            )
            return self._round(state, ids, asked)

        ids: Sequence[Hashable]
        if self._choose:
            ids = self._choose(state)  # type: ignore[arg-type]
        elif self._sample:
            rng = np.random.default_rng([self._seed, number])
            ids = self._sampled(self._sample(number, rng))
        else:
            return self._sampler.run(number, drawn)
        if unknown := [i for i in ids if i not in self._positions]:
            raise ValueError(
                f"The cohort of round {number} has the id {unknown[0]!r}, which is not "
                f"in the population. Its ids are like {every[0]!r}."
            )
        stays = self._sampler.remaining(number, len(ids))
        return self._round(state, tuple(itertools.compress(ids, stays)), len(ids))

    def _sampled(self, given: Any) -> Sequence[Hashable]:
        if isinstance(given, Iterator):
            given = list(given)
        flags = given.tolist() if hasattr(given, "tolist") else given
        if (
            type(flags) not in (list, tuple)
            or {*map(type, flags)} - _FLAGS
            or not flags
        ):
            return client_ids.listed(given)
        if len(flags) != len(self._population):
            raise ValueError(
                f"`sampler` gave a mask of {len(flags)} for {self._population}."
            )
        return self._population[flags].ids

    def continued(self, state: T, delta: float | None) -> T:
        """Returns a state from elsewhere, with this run's seed."""
        done = int(getattr(state, "round", 0))
        if done and delta is not None:
            warnings.warn(
                f"`epsilon` counts the {done} rounds of `state` as if they had this "
                "run's noise and cohort size, which a state does not record. If they "
                "had others, it does not hold. Resume from `checkpoints` instead, "
                "which are checked.",
                stacklevel=3,
            )
        if not isinstance(state, State) or int(state.seed) == self._seed:
            return state
        if (self._choose and done) or done % (self._sampler.period or 1):
            raise ValueError(
                f"`state` has the seed {int(state.seed)}, which decides the order in "
                "which FedBuff's or DP-FTRL's clients go on. Leave out `seed`."
            )
        return state._replace(seed=jnp.uint32(self._seed))  # type: ignore[return-value]

    def _round(
        self, state: T, ids: tuple[Any, ...], asked: int
    ) -> tuple[T, Metrics, Traffic]:
        if self._random_data is None:
            cohort = self._population[ids]
        else:
            cohort = tff_xla.Population({i: self._random_data[i] for i in ids})[:]
        state, metrics = self._process.next(state, cohort)
        if not isinstance(self._process, Process):
            return state, metrics, Traffic(ids, None, None)
        down, up = self._process._bytes
        return state, metrics, Traffic(ids, asked * down, len(ids) * up)

    @functools.cached_property
    def _positions(self) -> dict[Any, int]:
        return {client: i for i, client in enumerate(self._population.ids)}

    def epsilon(self, number: int, delta: float) -> float:
        """Returns the privacy spent up to a round, which has just run."""
        if self._spent is None:
            multiplier = self._settings.get("noise_multiplier")
            if multiplier is None:
                multiplier = mechanisms.noise_multiplier(self._sampler.mechanisms)
            if multiplier is None or self._sample:
                raise ValueError(
                    "`delta` is for the ε of a private aggregator, on the cohorts that "
                    "`train` draws itself."
                )
            rate, period = self._size / len(self._population), self._sampler.period
            self._spent = accounting.by_round(multiplier, rate, period, delta)
        return self._spent(number)

    def first(self, initial: T, number: int) -> tuple[T, Metrics, Traffic]:
        """Runs the first round, and notes how far it moves the weights."""
        result = self.next(initial, number)
        self._first_step = _distance(initial, result[0])
        return result

    def notes(self, history: History) -> dict[str, object]:
        """Returns what a checkpoint holds beside the state."""
        return {
            "run": self._identity(),
            "first_step": self._first_step,
            "poisson": self._sampler.poisson,
            "history": history,
            "traffic": [
                (self._encoded(cohort), down, up)
                for cohort, down, up in zip(
                    history.cohorts, history.bytes_down, history.bytes_up, strict=True
                )
            ],
        }

    def _encoded(self, cohort: tuple[Any, ...] | None) -> list[int] | str | None:
        if cohort is self._population.ids:
            return "all"
        return None if cohort is None else [self._positions[i] for i in cohort]

    def history_in(self, found: Checkpoint) -> History:
        """Returns the history in a checkpoint of this run."""
        history, every = History(found.notes["history"]), self._population.ids
        for i, (cohort, down, up) in enumerate(found.notes.get("traffic", ())):
            if cohort is not None:
                history.cohorts[i] = (
                    every if cohort == "all" else tuple(every[j] for j in cohort)
                )
            history.bytes_down[i], history.bytes_up[i] = down, up
        return history

    def _identity(self) -> dict[str, object]:
        ids = zlib.crc32(client_ids.tags(self._population.ids).tobytes())
        drawing: dict[str, object] = {"seed": self._seed, "cohort_size": self._size}
        drawing |= {"dropout": self._dropout} if self._dropout else {}
        drawing |= {"sampler": True} if self._sample else {}
        return self._settings | drawing | {"checksum of the ids": ids}

    def require_same(
        self, found: Checkpoint, initial: T, first: int, rounds: int, where: Directory
    ) -> None:
        """Refuses another run's checkpoint, or warns where it cannot be sure."""
        if "run" not in found.notes:
            raise ValueError(f"The checkpoint in {where} was not written by `train`.")
        identity, recorded = self._identity(), dict(found.notes["run"])
        declared = recorded.get("noise_multiplier") is not None
        if "poisson" not in found.notes and not declared:
            recorded.pop("noise_multiplier", None)  # A wrapper may have hidden it.
        for name in [*recorded, *(name for name in _OPTIONAL if name in identity)]:
            if identity.get(name) != (value := recorded.get(name)):
                raise ValueError(
                    f"The checkpoint in {where} is of another run: its {name} is "
                    f"{_shown(value)}, not {_shown(identity.get(name))}. Use another "
                    "directory."
                )
        if found.round > rounds:
            raise ValueError(
                f"The checkpoint in {where} is of round {found.round}, past the "
                f"{rounds} asked for. Ask for more, or use another directory."
            )
        # A loss or an optimizer cannot be compared with the earlier one, but its effect
        # can: run the first round again. Other devices round a little differently.
        self.first(initial, first)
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


def _shown(setting: object) -> str:
    """A float32 is shown as it was written: 0.1, and not 0.10000000149011612."""
    is_narrow = isinstance(setting, float) and float(np.float32(setting)) == setting
    return str(np.float32(setting)) if is_narrow else repr(setting)  # type: ignore[arg-type]


def _distance(before: PyTree, after: PyTree) -> float:
    """Returns how far the weights have moved; of another kind of state, all floats."""
    old, new = (jax.tree.leaves(getattr(s, "params", s)) for s in (before, after))
    squares = (
        np.sum(np.square(np.asarray(a, float) - np.asarray(b, float)))
        for a, b in zip(old, new, strict=True)
        if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)
    )
    return math.sqrt(sum(squares))
