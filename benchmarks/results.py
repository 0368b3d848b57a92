"""The records of trials: their files, and the statistics of their rounds."""

import json
import pathlib
from collections.abc import Iterable

import numpy as np

from benchmarks.trials import Record


def load(paths: Iterable[pathlib.Path]) -> list[Record]:
    """Of the same trial on the same machine, the last file's stands."""
    trials = (t for path in paths for t in json.loads(path.read_text("utf-8")))
    latest = {
        (hardware(t), t["part"], t["workload"], t.get("cohort")): t for t in trials
    }
    return list(latest.values())


def hardware(trial: Record) -> str:
    machine = trial["machine"]
    if machine["platform"] == "cpu":
        devices = f"{machine['devices']} CPU devices on {machine['processor']}"
        devices += f", {machine['kernels']} kernels" if machine.get("kernels") else ""
        devices += ", on the accelerator's path" if machine.get("forced") else ""
    else:
        devices = f"{machine['devices']} x {machine['device']}"
        devices += f" at {machine['precision']} precision"
    return f"{devices}, jax {machine['jax']}"


def by_hardware(trials: list[Record]) -> dict[str, list[Record]]:
    groups: dict[str, list[Record]] = {}
    for trial in trials:
        groups.setdefault(hardware(trial), []).append(trial)
    return groups


def finished(trial: Record) -> Record:
    return {k: e for k, e in trial["entries"].items() if e["status"] == "ok"}


def later(entry: Record) -> np.ndarray:
    return np.array(entry["seconds"][1:])


def quartiles(values: np.ndarray) -> np.ndarray:
    return np.percentile(values, [25, 50, 75])


def paired(*entries: Record) -> list[np.ndarray]:
    """Returns the times of the later rounds that all of these entries ran."""
    count = min((len(later(entry)) for entry in entries), default=0)
    return [later(entry)[:count] for entry in entries]


def fastest(trial: Record, among: Iterable[str]) -> Record | None:
    entries = [entry for key, entry in finished(trial).items() if key in among]
    medians = [np.median(seconds) for seconds in paired(*entries)]
    return entries[np.argmin(medians)] if entries else None


def ahead_from(ours: Record, peers: Iterable[Record]) -> float:
    """Returns the round from which our total time is below every peer's, or infinity.

    The first round counts as measured, with its compilation, and each later one as the
    median.
    """
    rounds = [1.0]
    for peer in peers:
        behind = ours["seconds"][0] - peer["seconds"][0]
        own, theirs = paired(ours, peer)
        gain = np.median(theirs - own)
        rounds.append(np.floor(behind / gain) + 2 if gain > 0 else np.inf)
    return max(rounds)
