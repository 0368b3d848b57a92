"""Runs one round of any process, and keeps the ledgers of the states in it."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from tff_xla.learning._aggregators import ledger
from tff_xla.learning._aggregators.noise import Noise, found_in
from tff_xla.learning._algorithms import Process, State, continuing
from tff_xla.learning._data.client_ids import Cohort
from tff_xla.learning._federated import PyTree, T, holds, map_nodes, nodes
from tff_xla.learning._training.cohorts import Cohorts, Drawn
from tff_xla.learning._training.history import Round

Metrics = Mapping[str, PyTree]


class IterativeProcess(Protocol[T]):
    """What `train` needs of a process whose states have the type `T`."""

    def initialize(self, seed: int, /) -> T: ...
    def next(self, state: T, cohort: Cohort, /) -> tuple[T, Metrics]: ...


def had_by(state: PyTree) -> int:
    """Returns a state's number of rounds, if any. An array's `round` is a method."""
    number = getattr(state, "round", 0)
    return 0 if callable(number) else int(number)


def continued(state: T, initial: T, cohorts: Cohorts) -> T:
    """Returns a state from elsewhere, fitted to this run's process and seed."""
    firsts = nodes(initial, State)
    if len(firsts) == len(nodes(state, State)):
        each = iter(firsts)
        state = map_nodes(lambda x: continuing.fitted(x, next(each)), state, State)
    if not isinstance(state, State) or int(state.seed) == cohorts.seed:
        return state
    if cohorts.follows_seed(int(state.round), found_in(state)):
        raise ValueError(
            f"The state has the seed {int(state.seed)}, which decides the order in "
            "which the clients of DP-FTRL, or of a schedule such as FedBuff's, go on. "
            f"Leave out `seed`, or for a checkpoint pass `seed={int(state.seed)}`."
        )
    return state._replace(seed=jnp.uint32(cohorts.seed))  # type: ignore[return-value]


def spent(state: PyTree) -> list[list[float]] | None:
    """Returns the entries of the one ledger in a pytree, if there is just one."""
    ledgers = [x.ledger for x in nodes(state, State) if holds(x.aggregator, Noise)]
    if len(ledgers) != 1 or ledgers[0] is None:
        return None
    return ledger.entries_of(ledgers[0]).tolist()


def run(
    process: IterativeProcess[T],
    state: T,
    cohorts: Cohorts,
    number: int,
    past: list[Round],
) -> tuple[T, Round]:
    """Draws a cohort, and runs the round `number` on it."""
    return _on(process, state, cohorts, number, cohorts.draw(number, state, [], past))


def run_privately(
    process: IterativeProcess[T],
    state: T,
    cohorts: Cohorts,
    number: int,
    past: list[Round],
) -> tuple[T, Round]:
    """As `run`, for a state that holds a `Noise`. It tells the ledger of the draw."""
    drawn = cohorts.draw(number, state, found_in(state), past)
    new, round = _on(process, _told(state, drawn.credit), cohorts, number, drawn)
    new = _told(new, None)  # Otherwise an unused draw would count for a later round.
    before, after = (
        [x for x in nodes(tree, State) if x.ledger] for tree in (state, new)
    )
    if len(before) == len(after) == 1 and _is_unrecorded(before[0], after[0]):
        raise ValueError(
            f"Round {number} has added nothing to the ledger of the process's private "
            "state, so ε would not hold. Run the private round on every cohort, even "
            "an empty one, and return its state. To change or undo its step, use "
            "`state._replace(params=...)` on that state."
        )
    return new, round._replace(spent=spent(new))


def _is_unrecorded(before: Any, after: Any) -> bool:
    """Only before its first private round may a process leave its state alone."""
    if after.ledger.releases > before.ledger.releases:
        return False
    same = jax.tree.map(np.array_equal, before.params, after.params)
    return bool(before.ledger.releases) or not jax.tree.all(same)


def _on(
    process: IterativeProcess[T], state: T, cohorts: Cohorts, number: int, drawn: Drawn
) -> tuple[T, Round]:
    state, metrics = process.next(state, cohorts.population[drawn.ids])
    down = up = None
    if isinstance(process, Process):
        metrics, down, up = process._round.payload.totals(
            metrics, drawn.asked, len(drawn.ids)
        )
    if "round" in metrics:
        raise ValueError("The history has its own `round`. Rename that metric.")
    return state, Round({"round": number, **metrics}, drawn.ids, down, up, None)


def _told(tree: T, drawn: ledger.Draw | None) -> T:
    def told(state: State) -> State:
        if state.ledger is None or state.ledger.drawn is drawn:
            return state
        return state._replace(ledger=state.ledger._replace(drawn=drawn))

    return map_nodes(told, tree, State)
