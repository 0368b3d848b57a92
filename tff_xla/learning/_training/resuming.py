"""Keeps a run's checkpoints: finds where it was, and refuses those of another run."""

import warnings
from collections.abc import Collection, Iterator
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp

import tff_xla
from tff_xla.learning._aggregators.noise import Noise
from tff_xla.learning._algorithms import State
from tff_xla.learning._federated import T, map_nodes
from tff_xla.learning._old_formats import checkpoints as format_1
from tff_xla.learning._training import (
    checkpoints,
    identity,
    named_arrays,
    summaries,
)
from tff_xla.learning._training.checkpoints import Checkpoint
from tff_xla.learning._training.cohorts import Cohorts
from tff_xla.learning._training.folders import Directory
from tff_xla.learning._training.history import Round
from tff_xla.learning._training.identity import Difference, Identity

_NAMES = "round", "data", "start", "callback"  # For `changed`, beside the settings.
_OF_COHORTS = {"sampler", "seed", "dropout", "data"}


class Progress(NamedTuple, Generic[T]):
    """How far a run has come."""

    round: int
    state: T
    rounds: list[Round]
    stopped: bool = False  # Whether its callback has ended it.


class Checkpoints(Generic[T]):
    """The checkpoints of one run. `initial` is its process's first state."""

    def __init__(
        self,
        directory: Directory,
        process: Any,
        initial: T,
        start: T,
        cohorts: Cohorts,
        *,
        is_given: bool,
        earlier: int,
    ) -> None:
        named_arrays.flatten(start)  # Refuses what a checkpoint cannot hold.
        self._directory, self._process, self._cohorts = directory, process, cohorts
        self._initial, self._start, self._is_given = initial, start, is_given
        self._identity = identity.of(process, initial, cohorts)
        self._identity["start"] = identity.start_of(start, is_given=is_given)
        self._journal: Any = None
        # How many rounds drew their cohorts in another run, or before a named change.
        self._earlier = earlier

    def resumed(self, rounds: int, changed: Collection[str]) -> Progress[T] | None:
        """Returns what the newest checkpoint holds, if there is one."""
        where, population = self._directory, self._cohorts.population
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
        state, past = found.state, found.rounds
        if past is None:
            then = format_1.identity_in(found.notes)
            past = format_1.rounds_in(found.notes, population.ids)
            state, past = format_1.with_ledger(state, past, found.notes, population)
        else:
            then = found.notes["identity"]
        unlike = self._differences(found, then, past, changed)
        self._require_named(unlike, changed, then)
        if "start" not in unlike:  # A later call may leave out `state`.
            self._identity["start"] = then.get("start", self._identity["start"])
        if "round" in unlike and "first state" in then:
            names = summaries.unlike(then["first state"], self._identity["first state"])
            state = _restarted(
                state, self._initial, names, numbers_only="start" in unlike
            )
        return Progress(found.round, state, past, found.notes.get("stopped", False))

    def _differences(
        self,
        found: Checkpoint,
        then: Identity,
        past: list[Round],
        changed: Collection[str],
    ) -> dict[str, str]:
        unlike = dict(identity.differences(then, self._identity))
        self._earlier = found.notes.get("rounds before a change", 0)
        if "sampler" in changed or unlike.keys() & _OF_COHORTS:
            self._earlier = len(past)
        unlike |= self._other_cohorts(past)
        if "start" in then:
            unlike |= self._other_start(then["start"], found.state)
        elif not unlike and "round" not in changed:
            unlike |= format_1.differences(
                found.notes, self._process, self._start, self._cohorts
            )
        return unlike

    def _other_cohorts(self, past: list[Round]) -> Iterator[Difference]:
        """A sampler cannot be compared, but the cohorts that it gives can."""
        cohorts = self._cohorts
        if not cohorts.sample or cohorts.reads("state"):  # Earlier states are gone.
            return
        for round in past[self._earlier :]:
            number = round.row["round"]
            if round.cohort not in (None, cohorts.draw(number, None, [], past).ids):
                yield "sampler", f"its sampler gave another cohort for round {number}"
                return

    def _other_start(self, then: dict[str, Any], last: T) -> Iterator[Difference]:
        """A call may start where the run did, or from the checkpoint's own state."""
        now = self._identity["start"]
        if then["round"] and not self._is_given:
            return
        for start in identity.start_of(last, is_given=True), then:
            names = summaries.unlike(start["arrays"], now["arrays"])
            if start["round"] == now["round"] and not names:
                return
        cause = "`state` is neither its first nor its last"
        if then["round"] == now["round"]:
            cause = f"it started from a state with another `{names[0]}`"
        yield "start", f"{cause}, and going on from the checkpoint would ignore yours"

    def _require_named(
        self, unlike: dict[str, str], changed: Collection[str], then: Identity
    ) -> None:
        where = self._directory
        known = {*_NAMES, *then["settings"], *self._identity["settings"]}
        if refused := unlike.keys() - {*changed}:
            raise ValueError(
                f"The checkpoint in {where} is of another run: "
                f"{'; '.join(unlike[name] for name in sorted(refused))}. To start "
                "anew, use another directory. To keep its rounds and go on with the "
                f"change, pass `changed={sorted(known & {*unlike, *changed})}`."
            )
        if unknown := {*changed} - known:
            raise ValueError(
                f"`changed` has {min(unknown)!r}, which is none of {sorted(known)}."
            )
        if "round" not in changed and identity.is_unverified(then, self._identity):
            warnings.warn(
                f"The checkpoint in {where} is from other versions of tff_xla or its "
                "libraries, so its round can be compared with this one only in part. "
                "No difference was found, and the run goes on.",
                stacklevel=4,
            )

    def write(self, progress: Progress[T]) -> None:
        """Writes a checkpoint. `progress.rounds` is the same list each time."""
        from tff_xla.learning._training.journal import Journal  # It imports Orbax.

        self._journal = self._journal or Journal(progress.rounds)
        self._identity = identity.without_counters(self._identity, self._process)
        notes = {
            "identity": self._identity,
            "stopped": progress.stopped,
            "rounds before a change": self._earlier,
        }
        checkpoint = Checkpoint(progress.round, progress.state, notes)
        with tff_xla.deferred_checks():  # Raises first if the round failed one.
            checkpoints.write(self._directory, checkpoint, self._journal)


def _restarted(
    state: T, initial: T, names: Collection[str], *, numbers_only: bool
) -> T:
    """Gives the arrays of these names their new first values, such as an injected rate.

    If the first weights differ, so may an optimizer's copy of them, which must stay.
    """

    def chosen(path: Any, old: Any, new: Any) -> Any:
        is_named = named_arrays.name_of(path) in names
        return new if is_named and not (numbers_only and jnp.ndim(new)) else old

    # `continuing.py` fits a `Noise`, which has to keep its count.
    parts = jax.tree.map_with_path(
        chosen,
        *map(identity.kept_by, (state, initial)),
        is_leaf=lambda x: isinstance(x, Noise),
    )
    each = iter(parts)
    return map_nodes(lambda x: x._replace(**next(each)), state, State)
