"""The training loop."""

import collections
import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import tff_xla
from tff_xla.learning import _checks
from tff_xla.learning._algorithms import Process
from tff_xla.learning._data.client_ids import CohortLike
from tff_xla.learning._federated import PyTree, T
from tff_xla.learning._training.checkpoints import Checkpoint, read, write
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.history import EVALUATED, History
from tff_xla.learning._training.runs import (
    IterativeProcess,
    Metrics,
    Run,
    Sample,
    Traffic,
)

_AHEAD = 2  # How many rounds the host may send before it reads one's metrics.


def train(
    process: IterativeProcess[T],
    population: CohortLike,
    *,
    rounds: int,
    cohort_size: int | None = None,
    seed: int | None = None,
    state: T | None = None,
    sampler: Sample | None = None,
    dropout: float = 0.0,
    callback: Callable[[int, T, dict[str, Any]], object] | None = None,
    evaluate: Callable[[T], Metrics] | None = None,
    evaluate_every: int = 10,
    checkpoints: Directory | None = None,
    checkpoint_every: int = 50,
    delta: float | None = None,
    tensorboard: Directory | None = None,
    progress: bool = True,
) -> tuple[T, History]:
    """Runs a process for some rounds, each on a cohort drawn at random.

    Args:
        process: A `Process`, or anything with `initialize(seed)` and `next(state,
            cohort)`, which returns the state and a dict of metrics.
        population: A `tff_xla.Population`, or what one is made from. Data sets with
            random examples are then read again in each round.
        rounds: How many rounds there are in all, those that a checkpoint or `state`
            has had included.
        cohort_size: The clients in a round, drawn without replacement; by default all.
            With a private aggregator it is their expected number: each client joins
            on its own, as `epsilon` assumes.
        seed: It decides the cohorts, the shuffles, dropout and noise. By default it
            is 0, or that of `state`.
        state: The state to go on from. A checkpoint in `checkpoints` comes first.
        sampler: In place of `cohort_size`, a function from the round, which counts
            from 1, and a NumPy generator to the ids of the cohort, or to a mask.
        dropout: The probability that a client of the cohort fails to report.
        callback: `callback(round, state, metrics)` is called after each round, with
            its row of the history. A true result stops the run.
        evaluate: Returns a dict of metrics for a state, such as
            `lambda state: evaluation(state, held_out)`.
        evaluate_every: The rounds between evaluations. The last is evaluated too.
        checkpoints: A directory to resume from, if it has a checkpoint, and to write
            checkpoints to.
        checkpoint_every: The rounds between checkpoints. The last is saved too.
        delta: With a private aggregator, the δ for which each row of the history gets
            the `epsilon` that has been spent so far.
        tensorboard: A directory to which each round's numbers are written for it.
        progress: Whether to show a bar.

    Returns:
        The last state, and the `History` of the rounds.

    Raises:
        KeyboardInterrupt: On Ctrl-C. Its attributes `state` and `history` hold the
            rounds that have finished.

    Examples:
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

    rounds = _checks.count("rounds", rounds, 0)
    seed = _checks.seed(int(getattr(state, "seed", 0)) if seed is None else seed)
    _checks.count("evaluate_every", evaluate_every)
    _checks.count("checkpoint_every", checkpoint_every)
    run = Run(process, population, cohort_size, seed, sampler, dropout)
    initial = run.initialize()  # It also shows whether the process is private.
    done = 0 if state is None else int(getattr(state, "round", 0))
    if done and done >= rounds:
        raise ValueError(
            f"`state` has had {done} rounds, and `rounds` counts those too. For "
            f"{rounds} more, pass `rounds={done + rounds}`."
        )
    current = initial if state is None else run.continued(state, delta)
    first, history = done + 1, History()
    if checkpoints is not None and (found := read(checkpoints, current)):
        run.require_same(found, current, first, rounds, checkpoints)
        done, current, history = found.round, found.state, run.history_in(found)
    bar = auto.tqdm(total=rounds, initial=done, unit="round", disable=not progress)
    with bar, _Recorder(history, current, bar, tensorboard) as recorder:
        for number in range(done + 1, rounds + 1):
            step = (
                run.first if number == first and checkpoints is not None else run.next
            )
            current, metrics, traffic = step(current, number)
            row = {"round": number, **metrics}
            if delta is not None:
                row["epsilon"] = run.epsilon(
                    number, _checks.within("delta", delta, 0, 1)
                )
            if evaluate and (number % evaluate_every == 0 or number == rounds):
                row |= {EVALUATED + name: x for name, x in evaluate(current).items()}
            recorder.add(row, current, traffic, leave=0 if callback else _AHEAD)
            stops = bool(callback and callback(number, current, dict(history[-1])))
            if stops and evaluate and number % evaluate_every and number < rounds:
                history[-1] |= {
                    EVALUATED + k: _plain(x) for k, x in evaluate(current).items()
                }
            due = number % checkpoint_every == 0 or number == rounds or stops
            if checkpoints is not None and due:
                recorder.wait()
                checkpoint = Checkpoint(number, current, run.notes(history))
                with tff_xla.deferred_checks():  # Raises first if the round failed one.
                    write(checkpoints, checkpoint)
            if stops:
                break
        recorder.wait()
    if isinstance(process, Process):
        process._monitor.finish(current)
    return current, history


def _plain(metric: PyTree) -> PyTree:
    return jax.tree.map(lambda x: np.asarray(x).tolist(), metric)


class _Recorder(contextlib.AbstractContextManager["_Recorder"]):
    """Adds rounds to the history as they finish, and shows them."""

    def __init__(
        self, history: History, state: PyTree, bar: Any, tensorboard: Directory | None
    ) -> None:
        self._history, self._bar = history, bar
        self._lists: list[list[Any]] = [
            history.cohorts,
            history.bytes_down,
            history.bytes_up,
        ]
        self._last = len(history), state  # One assignment, which Ctrl-C cannot split.
        self._pending = collections.deque[tuple[dict[str, PyTree], Traffic]]()
        self._writer = None
        if tensorboard is not None:
            import tensorboardX

            self._writer = tensorboardX.SummaryWriter(
                os.path.expanduser(tensorboard), flush_secs=2
            )

    def add(
        self, row: dict[str, PyTree], state: PyTree, traffic: Traffic, leave: int
    ) -> None:
        self._pending.append((row, traffic))
        self._last = self._last[0] + 1, state
        self.wait(leave)

    def wait(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` rounds."""
        while len(self._pending) > leave:
            raw, traffic = self._pending[0]
            row = {name: _plain(x) for name, x in raw.items()}
            if not self._history or self._history[-1]["round"] != row["round"]:
                for values, value in zip(self._lists, traffic, strict=True):
                    values[len(self._history) :] = [value]
                self._history.append(row)
            self._pending.popleft()
            if "loss" in row:
                self._bar.set_postfix(loss=row["loss"], refresh=False)
            self._bar.update()
            shown = row | {"bytes_down": traffic.down, "bytes_up": traffic.up}
            for name, value in shown.items() if self._writer else ():
                if name != "round" and isinstance(value, int | float):
                    self._writer.add_scalar(name, value, row["round"])  # type: ignore[union-attr]

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.wait()
            count, state = self._last
            for values in self._history, *self._lists:
                del values[count:]
            vars(error).update(state=state, history=self._history)
            error.add_note(
                "This exception's `state` and `history` hold the run so far."
            )
        if self._writer:
            self._writer.close()
