"""Runs one round of any process, and keeps the ledgers of the states in it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp

from tff_xla.learning._aggregators import ledger
from tff_xla.learning._aggregators.noise import Noise, found_in
from tff_xla.learning._algorithms import Process, State, continuing
from tff_xla.learning._data.client_ids import Cohort
from tff_xla.learning._federated import PyTree, T, holds, map_nodes, nodes
from tff_xla.learning._training.cohorts import Cohorts, Drawn

Metrics = Mapping[str, PyTree]


class IterativeProcess(Protocol[T]):
    """What `train` needs of a process whose states have the type `T`."""

    def initialize(self, seed: int, /) -> T: ...
    def next(self, state: T, cohort: Cohort, /) -> tuple[T, Metrics]: ...


class Round(NamedTuple):
    """What is kept of a round."""

    row: dict[str, Any]
    cohort: tuple[Any, ...] | None
    bytes_down: int | None
    bytes_up: int | None
    spent: list[list[float]] | None  # The entries of the ledger after it.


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
            "which FedBuff's or DP-FTRL's clients go on. Leave out `seed`."
        )
    return state._replace(seed=jnp.uint32(cohorts.seed))  # type: ignore[return-value]


def spent(state: PyTree) -> list[list[float]] | None:
    """Returns the entries of the one ledger in a pytree, if there is just one."""
    private = [x for x in nodes(state, State) if holds(x.aggregator, Noise)]
    if len(private) != 1:
        return None
    noise = found_in(private[0].aggregator)
    return ledger.caught_up(private[0].ledger, noise).entries.tolist()


def run(
    process: IterativeProcess[T], state: T, cohorts: Cohorts, number: int
) -> tuple[T, Round]:
    """Draws a cohort, and runs the round `number` on it."""
    return _on(process, state, cohorts, number, cohorts.draw(number, state, []))


def run_privately(
    process: IterativeProcess[T], state: T, cohorts: Cohorts, number: int
) -> tuple[T, Round]:
    """As `run`, for a state that holds a `Noise`. It tells the ledger of the draw."""
    drawn, before = cohorts.draw(number, state, found_in(state)), spent(state)
    state, round = _on(process, _told(state, drawn.credit), cohorts, number, drawn)
    state = _told(state, None)  # A state that was not used must not use the draw later.
    after = spent(state)
    if before and after is not None and _count(after) < _count(before):
        raise ValueError(
            f"In round {number} the process went back to an earlier private state, "
            "which forgets the privacy spent since and repeats its noise. To undo "
            "rounds, use `state._replace(params=earlier.params)`."
        )
    return state, round._replace(spent=after)


def _count(entries: list[list[float]]) -> float:
    return sum(count for *_, count in entries)


def _on(
    process: IterativeProcess[T], state: T, cohorts: Cohorts, number: int, drawn: Drawn
) -> tuple[T, Round]:
    state, metrics = process.next(state, cohorts.population[drawn.ids])
    down = up = None
    if isinstance(process, Process):
        down, up = drawn.asked * process._bytes[0], len(drawn.ids) * process._bytes[1]
    return state, Round({"round": number, **metrics}, drawn.ids, down, up, None)


def _told(tree: T, drawn: ledger.Draw | None) -> T:
    def told(state: State) -> State:
        own = state.ledger or ledger.Ledger()
        if own.drawn is drawn or not holds(state.aggregator, Noise):
            return state
        return state._replace(ledger=own._replace(drawn=drawn))

    return map_nodes(told, tree, State)
