"""The training loop."""

import collections
import math
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tff_xla
from tff_xla.learning import _checkpoints, _checks, _history, _ids

_AHEAD = 2  # How many rounds the host may send before it reads one's metrics.


def train(
    process: Any,
    population: Any,
    *,
    rounds: int,
    cohort_size: int | None = None,
    seed: int = 0,
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None,
    evaluate_every: int = 10,
    checkpoints: _checkpoints.Directory | None = None,
    checkpoint_every: int = 50,
    progress: bool = True,
) -> tuple[Any, _history.History]:
    """Runs a process, and returns its last state and its history.

    Args:
        process: A `Process`, or anything with `initialize(seed)` and `next(state,
            cohort)`, which returns the state and a dict of metrics.
        population: A `tff_xla.Population`, or what one is made from.
        rounds: How many rounds there are in all, those before a checkpoint included.
        cohort_size: The clients in a round, drawn without replacement; by default all.
            With a private aggregator it is their expected number: each client joins
            on its own, as `epsilon` assumes.
        seed: It decides the cohorts, the shuffles, dropout and noise.
        evaluate: Returns a dict of metrics for a state. It is called every
            `evaluate_every` rounds, and after the last.
        checkpoints: A directory to resume from, if it has a checkpoint, and to write
            one to every `checkpoint_every` rounds and after the last.
        progress: Whether to show a bar.
    """
    from tqdm import auto

    rounds, seed = _checks.count("rounds", rounds, 0), _checks.seed(seed)
    _checks.count("evaluate_every", evaluate_every)
    _checks.count("checkpoint_every", checkpoint_every)
    run = _Run(process, population, cohort_size, seed)
    done, state, history = 0, process.initialize(seed), _history.History()
    if checkpoints is not None and (found := _checkpoints.read(checkpoints, state)):
        run.require_same(found, state, rounds, checkpoints)
        done, state = found.round, found.state
        history += found.notes["history"]
    pending: collections.deque[dict[str, Any]] = collections.deque()
    with auto.tqdm(
        total=rounds, initial=done, unit="round", disable=not progress
    ) as bar:

        def record(leave: int) -> None:
            while len(pending) > leave:
                row = jax.device_get(pending[0])  # It sorts the names.
                history.append(
                    {k: np.asarray(row[k]).tolist() for k in pending.popleft()}
                )
                if "loss" in row:
                    bar.set_postfix(loss=history[-1]["loss"], refresh=False)
                bar.update()

        for number in range(done + 1, rounds + 1):
            before, (state, metrics) = state, run.next(state, number)
            if number == 1 and checkpoints is not None:
                run.first_step = _distance(before, state)
            del before
            pending.append({"round": number, **metrics})
            if evaluate and (number % evaluate_every == 0 or number == rounds):
                for name, value in evaluate(state).items():
                    pending[-1][_history.EVALUATED + name] = value
            record(_AHEAD)
            due = number % checkpoint_every == 0 or number == rounds
            if checkpoints is not None and due:
                record(0)
                checkpoint = _checkpoints.Checkpoint(number, state, run.notes(history))
                _checkpoints.write(checkpoints, checkpoint)
        record(0)
    return state, history


class _Run:
    """Draws the cohorts of a run, and tells its checkpoints from another run's."""

    def __init__(self, process: Any, population: Any, size: Any, seed: int) -> None:
        if not isinstance(population, tff_xla.Population):
            population = tff_xla.Population(population)
        size = _checks.count("cohort_size", len(population) if size is None else size)
        if size > len(population):
            raise ValueError(f"`cohort_size` is {size}, which {population} lacks.")
        self._process, self._population = process, population
        self._size, self._seed = size, seed
        self._settings = dict(getattr(process, "settings", {}))
        self.first_step = math.nan  # How far the first round moved the state.

    def next(self, state: Any, number: int) -> Any:
        rng, ids = np.random.default_rng([self._seed, number]), self._population.ids
        size = self._size
        if self._settings.get("noise_multiplier") is not None:
            size = rng.binomial(len(ids), size / len(ids))  # Poisson sampling.
        chosen = np.sort(rng.choice(len(ids), size, replace=False))
        return self._process.next(state, self._population[[ids[i] for i in chosen]])

    def notes(self, history: _history.History) -> dict[str, Any]:
        return {
            "run": self._identity(),
            "first_step": self.first_step,
            "history": history,
        }

    def _identity(self) -> dict[str, Any]:
        ids = zlib.crc32(_ids.tags(self._population.ids).tobytes())
        own = {
            "seed": self._seed,
            "cohort_size": self._size,
            "checksum of the ids": ids,
        }
        return self._settings | own

    def require_same(
        self, found: _checkpoints.Checkpoint, initial: Any, rounds: int, where: Any
    ) -> None:
        if "run" not in found.notes:
            raise ValueError(f"The checkpoint in {where} was not written by `train`.")
        identity = self._identity()
        for name, value in found.notes["run"].items():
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
        self.first_step = found.notes["first_step"]
        again = _distance(initial, self.next(initial, 1)[0])
        if not np.isclose(again, self.first_step, rtol=0.01, atol=0, equal_nan=True):
            warnings.warn(
                f"Resuming from {where}, but the first round now moves the weights by "
                f"{again:.4g} and then did by {self.first_step:.4g}. If the model, an "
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
