"""Collects a run's rounds as they finish, and shows them."""

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from tff_xla.learning._federated import PyTree
from tff_xla.learning._training import literals
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.history import History, Round


def plain(metrics: Mapping[str, PyTree]) -> dict[str, Any]:
    """Returns metrics with Python's numbers and lists for their arrays."""
    return {
        name: jax.tree.map(lambda x: np.asarray(x).tolist(), metric)
        for name, metric in metrics.items()
    }


def history_of(rounds: list[Round]) -> History:
    """Returns what users get of some rounds."""
    history = History()
    for round in rounds:
        history._add(round)
    return history


def rounds_of(history: Iterable[Mapping[str, Any]], done: int) -> list[Round]:
    """Returns the rounds of a user's history, which must end with the round `done`."""
    given = history if isinstance(history, History) else History(map(dict, history))
    if given and given[-1].get("round") != done:
        raise ValueError(
            f"`history` ends with round {given[-1].get('round')}, but the state has "
            f"had {done}. Pass the `state` and the `history` that one call returned."
        )
    parts = zip(given, given.cohorts, given.bytes_down, given.bytes_up, strict=True)
    return [Round(dict(row), ids, down, up, None) for row, ids, down, up in parts]


class Recorder(contextlib.AbstractContextManager["Recorder"]):
    """Adds to `rounds`. Reading a round's metrics waits for it, so that is put off."""

    def __init__(
        self,
        rounds: list[Round],
        state: PyTree,
        done: int,
        bar: Any,
        tensorboard: Directory | None,
        is_saved: bool,
    ) -> None:
        self._rounds, self._bar, self._is_saved = rounds, bar, is_saved
        self._last = len(rounds), state  # One assignment, which Ctrl-C cannot split.
        self._pending = collections.deque[Round]()
        self._log = None
        if tensorboard is not None and not jax.process_index():
            from tff_xla.learning._training.tensorboard import Log

            self._log = Log(tensorboard, first=done + 1)
            for round in rounds if self._log.is_new else ():
                self._show(round)

    def add(self, round: Round, state: PyTree, leave: int) -> None:
        self._pending.append(round)
        self._last = self._last[0] + 1, state
        self.wait(leave)

    def amend(self, metrics: Mapping[str, PyTree]) -> None:
        """Adds metrics to the last round."""
        self.wait()
        self._rounds[-1].row.update(more := self._plain(metrics))
        if self._log:
            self._log.add(self._rounds[-1].row["round"], more)

    def wait(self, leave: int = 0) -> None:
        """Waits for all but the last `leave` rounds."""
        while len(self._pending) > leave:
            round = self._pending[0]
            row = self._plain(round.row)
            if not self._rounds or self._rounds[-1].row["round"] != row["round"]:
                self._rounds.append(round._replace(row=row))
            self._pending.popleft()
            if "loss" in row:
                self._bar.set_postfix(loss=row["loss"], refresh=False)
            self._bar.update()
            self._show(round._replace(row=row))

    def _show(self, round: Round) -> None:
        if self._log:
            sent = {"bytes_down": round.bytes_down, "bytes_up": round.bytes_up}
            self._log.add(round.row["round"], round.row | sent)

    def flush(self) -> None:
        """Waits for all rounds, and puts them on the disk for TensorBoard."""
        self.wait()
        if self._log:
            self._log.flush()

    def _plain(self, metrics: Mapping[str, PyTree]) -> dict[str, Any]:
        row = plain(metrics)
        if self._is_saved:  # Now, and not when the next checkpoint is due.
            literals.checked("metric", row)
        return row

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.wait()
            count, state = self._last
            vars(error).update(state=state, history=history_of(self._rounds[:count]))
            error.add_note(
                "This exception's `state` and `history` hold the run so far."
            )
        if self._log:
            self._log.close()
