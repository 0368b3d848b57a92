"""Keeps a run's checkpoints: finds where it was, and refuses those of another run."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any, Generic, NamedTuple

import tff_xla
from tff_xla.learning._federated import T
from tff_xla.learning._training import checkpoints, format_1, identity, named_arrays
from tff_xla.learning._training.checkpoints import Checkpoint
from tff_xla.learning._training.cohorts import Cohorts
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.identity import Difference
from tff_xla.learning._training.rounds import Round


class Progress(NamedTuple, Generic[T]):
    """How far a run has come."""

    round: int
    state: T
    rounds: list[Round]
    stopped: bool = False  # Whether its callback has ended it.


class Checkpoints(Generic[T]):
    """The checkpoints of one run."""

    def __init__(
        self, directory: Directory, process: Any, initial: T, start: T, cohorts: Cohorts
    ) -> None:
        named_arrays.flatten(start)  # Refuses what a checkpoint cannot hold.
        self._directory, self._process, self._cohorts = directory, process, cohorts
        self._identity, self._start = (
            identity.of(process, initial, start, cohorts),
            start,
        )
        self._journal: Any = None
        self._earlier = 0  # How many of the rounds were run before a deliberate change.

    def resumed(self, rounds: int, changed: Collection[str]) -> Progress[T] | None:
        """Returns what the newest checkpoint holds, if there is one."""
        where = self._directory
        if not (found := checkpoints.read(where, self._start, with_rounds=True)):
            return None
        if not found.notes:
            raise ValueError(
                f"The checkpoint in {where} was not written by `train`. Pass what "
                "`load_checkpoint` reads as `state`, and use another directory."
            )
        if found.round > rounds:
            raise ValueError(
                f"The checkpoint in {where} is of round {found.round}, past the "
                f"{rounds} asked for. Ask for more, or use another directory."
            )
        is_old = found.rounds is None
        then = format_1.identity_in(found.notes) if is_old else found.notes["identity"]
        state, past = found.state, found.rounds or []
        if is_old:
            past = format_1.rounds_in(found.notes, self._cohorts.population.ids)
        self._earlier = found.notes.get("rounds before a change", 0)
        unlike = dict(identity.differences(then, self._identity))
        if "sampler" in changed or unlike.keys() & {
            "sampler",
            "seed",
            "dropout",
            "data",
        }:
            self._earlier = len(past)
        unlike |= self._other_differences(found, past)
        if refused := unlike.keys() - {*changed}:
            raise ValueError(
                f"The checkpoint in {where} is of another run: "
                f"{'; '.join(unlike[name] for name in sorted(refused))}. To start "
                "anew, use another directory. To keep its rounds and go on with the "
                f"change, pass `changed={sorted({*unlike, *changed})}`."
            )
        if "round" not in changed and identity.is_unverified(then, self._identity):
            warnings.warn(
                f"The checkpoint in {where} is from other versions of tff_xla or its "
                "libraries, so the operations of its round cannot be compared with "
                "this one's. Nothing that it records differs, and the run goes on.",
                stacklevel=3,
            )
        if is_old and not unlike:
            state, past = format_1.with_ledger(state, past, found.notes, self._cohorts)
        if "weights" not in unlike:  # A later call may leave out `state`.
            self._identity["start"] = then.get("start", self._identity["start"])
        return Progress(found.round, state, past, found.notes.get("stopped", False))

    def _other_differences(
        self, found: Checkpoint, past: list[Round]
    ) -> Iterator[Difference]:
        """Compares what only the checkpoint's own rounds and state can show."""
        given = self._identity["start"]
        if given["round"] == found.round:
            yield from identity.start_differences(identity.start_of(found.state), given)
        if not self._cohorts.sample:
            return
        # A function cannot be compared, but the cohorts that it gives can.
        for round in past[self._earlier :]:
            number = round.row["round"]
            if round.cohort not in (None, self._cohorts.draw(number, None, []).ids):
                yield "sampler", f"its sampler gave another cohort for round {number}"
                return

    def write(self, progress: Progress[T]) -> None:
        """Writes a checkpoint. `progress.rounds` is the same list each time."""
        from tff_xla.learning._training.journal import Journal  # It imports Orbax.

        self._journal = self._journal or Journal(progress.rounds)
        notes = {
            "identity": identity.without_counters(self._identity, self._process),
            "stopped": progress.stopped,
            "rounds before a change": self._earlier,
        }
        checkpoint = Checkpoint(progress.round, progress.state, notes)
        with tff_xla.deferred_checks():  # Raises first if the round failed one.
            checkpoints.write(self._directory, checkpoint, self._journal)
