"""Reads checkpoints of the format 1, which had their history in the manifest.

They have no fingerprint and no ledger. `continuing.py` migrates the states themselves.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from tff_xla.learning._aggregators import ledger
from tff_xla.learning._aggregators.noise import Noise, found_in
from tff_xla.learning._algorithms import State, continuing
from tff_xla.learning._data import client_ids
from tff_xla.learning._federated import T, holds, map_nodes, nodes
from tff_xla.learning._training import identity
from tff_xla.learning._training.cohorts import Cohorts
from tff_xla.learning._training.rounds import Round

_OPTIONAL = ("dropout", "sampler", "steps")  # These settings were noted only if used.


def with_integer_keys(value: Any) -> Any:
    """JSON made strings of such keys, after the checksum had sorted them as numbers."""
    if isinstance(value, list):
        return [with_integer_keys(x) for x in value]
    if not isinstance(value, dict):
        return value
    kind = int if all(re.fullmatch(r"-?\d+", key) for key in value) else str
    return {kind(key): with_integer_keys(x) for key, x in value.items()}


def like(state: T, dtypes: dict[str, str]) -> T:
    """Returns `state` as that format had it, given the dtypes of the stored arrays."""

    def old(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        was_narrow = dtypes.get(name) in ("bfloat16", "float16")
        return (
            leaf.astype(dtypes[name]) if was_narrow and "optimizer/" in name else leaf
        )

    return jax.tree.map_with_path(
        old, map_nodes(continuing.as_in_format_1, state, State)
    )


def migrated(state: T, new: T, notes: dict[str, Any]) -> T:
    """Returns a stored state with the structure of `new`."""
    firsts = iter(nodes(new, State))
    multiplier = notes.get("run", {}).get("noise_multiplier")
    # A run that went on from `state=` did not know the noise of the earlier rounds.
    is_whole = [row["round"] for row in notes.get("history", [])[:1]] == [1]

    def known(noise: Noise) -> Noise:
        if multiplier is None or not is_whole or noise.settings.period:
            return noise
        count = len(nodes(new, Noise))  # Together they have the recorded multiplier.
        return noise._replace(weakest=np.float32(multiplier * count**0.5))

    def one(old: State) -> State:
        old = continuing.fitted(old, next(firsts))
        return old._replace(aggregator=map_nodes(known, old.aggregator, Noise))

    return map_nodes(one, state, State)


def identity_in(notes: dict[str, Any]) -> identity.Identity:
    """Returns the settings of the run that wrote a checkpoint."""
    settings = dict.fromkeys(_OPTIONAL) | notes["run"]
    if "poisson" not in notes and settings.get("noise_multiplier") is None:
        settings.pop("noise_multiplier", None)  # A wrapper may have hidden it.
    if multiplier := settings.get("noise_multiplier"):
        settings["noise_multiplier"] = float(str(np.float32(multiplier)))
    return {"settings": {name: identity.stored(x) for name, x in settings.items()}}


def rounds_in(notes: dict[str, Any], ids: tuple[Hashable, ...]) -> list[Round]:
    """Returns the history, whose cohorts were stored as positions in the population."""
    rounds, unknown = [], [(None, None, None)] * len(notes["history"])
    is_same = notes["run"]["checksum of the ids"] == client_ids.checksum(ids)
    for row, (at, down, up) in zip(
        notes["history"], notes.get("traffic", unknown), strict=True
    ):
        cohort = None
        if at is not None and is_same:
            cohort = ids if at == "all" else tuple(ids[i] for i in at)
        rounds.append(Round(row, cohort, down, up, None))
    return rounds


def with_ledger(
    state: T, rounds: Sequence[Round], notes: dict[str, Any], cohorts: Cohorts
) -> tuple[T, list[Round]]:
    """Writes the ledger of a run with the same settings, by drawing again."""
    private = [x for x in nodes(state, State) if holds(x.aggregator, Noise)]
    declared = notes["run"].get("noise_multiplier") is not None
    if not declared or len(private) != 1 or len(rounds) != int(private[0].round):
        return state, list(rounds)
    noise, own, charged = found_in(private), ledger.Ledger(), []
    period = int(noise[0].settings.period)

    def after(count: int) -> list[Noise]:
        place = (count - 1) % period + 1 if period and count else 0
        return [x._replace(releases=count, place=place) for x in noise]

    for count, round in enumerate(rounds):
        ids, credit = round.cohort, None
        if not cohorts.sample:
            ids, _, credit = cohorts.draw(count + 1, state, after(count))
        if round.cohort not in (None, ids):
            if period:  # Its passes had another length, which was not recorded.
                return state, list(rounds)
            credit = None
        own = ledger.charged(
            own._replace(drawn=credit), after(count + 1), ledger.hashed(ids or ())
        )
        charged.append(round._replace(spent=own.entries.tolist()))
    return map_nodes(
        lambda x: x._replace(ledger=own) if x is private[0] else x, state, State
    ), charged
