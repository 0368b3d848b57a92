"""The training loop."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._algorithms.process import Process
from tff_xla.learning._training import checkpoints as checkpointing
from tff_xla.learning._training import folders, runs
from tff_xla.learning._training.history import EVALUATED, History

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
    checkpoints: folders.Directory | None = None,
    checkpoint_every: int = 50,
    progress: bool = True,
) -> tuple[Any, History]:
    """Runs a process, and returns its last state and its history.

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
    run = runs.Run(process, population, cohort_size, seed)
    done, state, history = 0, run.initialize(), History()
    if checkpoints is not None and (found := checkpointing.read(checkpoints, state)):
        run.require_same(found, state, rounds, checkpoints)
        done, state = found.round, found.state
        history += found.notes["history"]
    pending: collections.deque[dict[str, Any]] = collections.deque()
    with auto.tqdm(
        total=rounds, initial=done, unit="round", disable=not progress
    ) as bar:

        def record(leave: int) -> None:
            while len(pending) > leave:
                history.append({k: _plain(x) for k, x in pending.popleft().items()})
                if "loss" in history[-1]:
                    bar.set_postfix(loss=history[-1]["loss"], refresh=False)
                bar.update()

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
                checkpoint = checkpointing.Checkpoint(number, state, run.notes(history))
                with tff_xla.deferred_checks():  # Raises first if the round failed one.
                    checkpointing.write(checkpoints, checkpoint)
        record(0)
    if isinstance(process, Process):
        process._watch.finish(state)
    return state, history


def _plain(metric: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x).tolist(), metric)
