"""The training loop, and how it tells its own checkpoints from another run's."""

import collections
import math
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Generic, Protocol

import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._algorithms import Process, sampling
from tff_xla.learning._data import client_ids, random_datasets
from tff_xla.learning._data.client_ids import Cohort, CohortLike
from tff_xla.learning._federated import PyTree, T
from tff_xla.learning._training.checkpoints import Checkpoint, read, write
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.history import EVALUATED, History

_AHEAD = 2  # How many rounds the host may send before it reads one's metrics.
_Metrics = Mapping[str, PyTree]


class IterativeProcess(Protocol[T]):
    """What `train` needs of a process whose states have the type `T`."""

    def initialize(self, seed: int, /) -> T: ...
    def next(self, state: T, cohort: Cohort, /) -> tuple[T, _Metrics]: ...


def train(
    process: IterativeProcess[T],
    population: CohortLike,
    *,
    rounds: int,
    cohort_size: int | None = None,
    seed: int = 0,
    evaluate: Callable[[T], _Metrics] | None = None,
    evaluate_every: int = 10,
    checkpoints: Directory | None = None,
    checkpoint_every: int = 50,
    progress: bool = True,
) -> tuple[T, History]:
    """Runs a process for some rounds, each on a cohort drawn at random.

    Args:
        process: A `Process`, or anything with `initialize(seed)` and `next(state,
            cohort)`, which returns the state and a dict of metrics.
        population: A `tff_xla.Population`, or what one is made from. Data sets with
            random examples are then read again in each round.
        rounds: How many rounds there are in all, those before a checkpoint included.
        cohort_size: The clients in a round, drawn without replacement; by default all.
            With a private aggregator it is their expected number: each client joins
            on its own, as `epsilon` assumes.
        seed: It decides the cohorts, the shuffles, dropout and noise.
        evaluate: Returns a dict of metrics for a state, such as
            `lambda state: evaluation(state, held_out)`.
        evaluate_every: The rounds between evaluations. The last is evaluated too.
        checkpoints: A directory to resume from, if it has a checkpoint, and to write
            checkpoints to.
        checkpoint_every: The rounds between checkpoints. The last is saved too.
        progress: Whether to show a bar.

    Returns:
        The last state, and the `History` of all the rounds.

    >>> model = learning.Model(lambda w, x: (w - x) ** 2, 0.0, [0.0])
    >>> process = learning.fed_sgd(model, optax.sgd(0.25), batch_size=1)
    >>> clients = {"ann": [4.0], "bob": [4.0], "cat": [4.0]}
    >>> state, history = learning.train(
    ...     process, clients, rounds=3, cohort_size=2, progress=False
    ... )
    >>> float(state.params), [row["loss"] for row in history]
    (3.5, [16.0, 4.0, 1.0])
    """
    from tqdm import auto

    rounds, seed = _checks.count("rounds", rounds, 0), _checks.seed(seed)
    _checks.count("evaluate_every", evaluate_every)
    _checks.count("checkpoint_every", checkpoint_every)
    run = _Run(process, population, cohort_size, seed)
    done, state, history = 0, run.initialize(), History()
    if checkpoints is not None and (found := read(checkpoints, state)):
        run.require_same(found, state, rounds, checkpoints)
        done, state = found.round, found.state
        history += found.notes["history"]
    pending: collections.deque[dict[str, PyTree]] = collections.deque()
    bar = auto.tqdm(total=rounds, initial=done, unit="round", disable=not progress)

    def record(leave: int) -> None:
        """Waits for all but the last `leave` rounds, and adds them to the history."""
        while len(pending) > leave:
            history.append({k: _plain(x) for k, x in pending.popleft().items()})
            if "loss" in history[-1]:
                bar.set_postfix(loss=history[-1]["loss"], refresh=False)
            bar.update()

    with bar:
        for number in range(done + 1, rounds + 1):
            if number == 1 and checkpoints is not None:
                state, metrics = run.first(state)
            else:
                state, metrics = run.next(state, number)
            pending.append({"round": number, **metrics})
            if evaluate and (number % evaluate_every == 0 or number == rounds):
                for name, value in evaluate(state).items():
                    pending[-1][EVALUATED + name] = value
            record(_AHEAD)
            due = number % checkpoint_every == 0 or number == rounds
            if checkpoints is not None and due:
                record(0)
                checkpoint = Checkpoint(number, state, run.notes(history))
                with tff_xla.deferred_checks():  # Raises first if the round failed one.
                    write(checkpoints, checkpoint)
        record(0)
    if isinstance(process, Process):
        process._monitor.finish(state)
    return state, history


def _plain(metric: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x).tolist(), metric)


class _Run(Generic[T]):
    """Draws the cohorts of a run, and tells its checkpoints from another run's."""

    def __init__(
        self,
        process: IterativeProcess[T],
        clients: CohortLike,
        size: int | None,
        seed: int,
    ) -> None:
        population, self._random_data = random_datasets.read(clients)
        size = _checks.count("cohort_size", len(population) if size is None else size)
        if size > len(population):
            raise ValueError(f"`cohort_size` is {size}, more than {population}.")
        self._process, self._population = process, population
        self._size, self._seed = size, seed
        self._settings = dict(getattr(process, "settings", {}))
        told = self._settings.get("population_size")
        if told not in (None, len(population)):
            raise ValueError(f"`population_size` is {told}, but this is {population}.")
        self._first_step = math.nan
        private = self._settings.get("noise_multiplier") is not None
        self._sampler = sampling.Sampler(len(population), size, seed, private)

    def initialize(self) -> T:
        return self._sampler.start(self._process.initialize)

    def next(self, state: T, number: int) -> tuple[T, _Metrics]:
        return self._sampler.run(
            number, lambda chosen: self._process.next(state, self._cohort(chosen))
        )

    def _cohort(self, chosen: np.ndarray) -> Cohort:
        ids = [self._population.ids[i] for i in chosen]
        if self._random_data is None:
            return self._population[ids]
        return tff_xla.Population({i: self._random_data[i] for i in ids})[:]

    def first(self, initial: T) -> tuple[T, _Metrics]:
        """Runs the first round, and notes how far it moves the weights."""
        state, metrics = self.next(initial, 1)
        self._first_step = _distance(initial, state)
        return state, metrics

    def notes(self, history: History) -> dict[str, object]:
        """Returns what a checkpoint holds beside the state."""
        return {
            "run": self._identity(),
            "first_step": self._first_step,
            "poisson": self._sampler.poisson,
            "history": history,
        }

    def _identity(self) -> dict[str, object]:
        ids = zlib.crc32(client_ids.tags(self._population.ids).tobytes())
        drawing = {"seed": self._seed, "cohort_size": self._size}
        return self._settings | drawing | {"checksum of the ids": ids}

    def require_same(
        self, found: Checkpoint, initial: T, rounds: int, where: Directory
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
        # A loss or an optimizer cannot be compared with the earlier one, but its effect
        # can: run the first round again. Other devices round a little differently.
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


def _distance(before: PyTree, after: PyTree) -> float:
    """Returns how far the weights have moved; of another kind of state, all floats."""
    old, new = (jax.tree.leaves(getattr(s, "params", s)) for s in (before, after))
    squares = (
        np.sum(np.square(np.asarray(a, float) - np.asarray(b, float)))
        for a, b in zip(old, new, strict=True)
        if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jnp.floating)
    )
    return math.sqrt(sum(squares))
