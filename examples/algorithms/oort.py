"""Oort: the server prefers clients whose loss is high, unless they are slow.

Lai et al., "Oort: Efficient Federated Learning via Guided Participant Selection", 2021,
algorithm 1. Here the pacer looks back once in each window, and a fixed share explores.
The authors' code also clips the utilities and scales them to [0, 1], which gives more
weight to the bonus for a long absence. The sampler keeps nothing of its own, so a run
resumes to the same bits.
"""

import functools
from typing import Any

import numpy as np
import optax

import digits
from tff_xla import learning

WINDOW, PACE, PENALTY, EXPLORED = 5, 2.0, 2, 0.3


def fed_avg_with_losses(model: learning.Model, **options: Any) -> learning.Process:
    def loss(params: Any, batch: Any) -> tuple:
        losses, metrics = digits.loss(params, batch)
        return losses, metrics | {"square": losses**2}

    model = learning.Model(loss, model.params, (np.zeros((1, 64)), [0]))
    process = learning.fed_avg(model, optax.sgd(0.3), batch_size=16, **options)
    return process.with_client_metrics()


def oort(
    round: int, rng: Any, history: learning.History, seconds: np.ndarray, size: int
) -> list[int]:
    """Chooses `size` clients. Client `i` takes `seconds[i]` for a round."""
    (utility, last), gains = np.zeros((2, len(seconds))), []
    for row, cohort in zip(history, map(list, history.cohorts), strict=True):
        root = np.sqrt(np.nan_to_num(row["client_square"]))  # It is NaN without data.
        utility[cohort], last[cohort] = root * row["client_examples"], row["round"]
        gains.append(utility[cohort].sum())
    # The deadline is put off whenever a window has gained less than the one before.
    windows = np.reshape(gains[: len(gains) // WINDOW * WINDOW], (-1, WINDOW)).sum(1)
    deadline = PACE * (1 + np.sum(np.diff(windows) < 0))
    known, new = np.flatnonzero(last), np.flatnonzero(last == 0)
    score = utility[known] + np.sqrt(0.1 * np.log(round) / last[known])
    score *= np.minimum(deadline / seconds[known], 1) ** PENALTY
    explored = min(max(int(EXPLORED * size), size - len(known)), len(new))
    if used := size - explored:
        score *= score >= 0.95 * np.sort(score)[-used]
    return [
        *drawn(rng, known, score, used),
        *drawn(rng, new, 1 / seconds[new], explored),
    ]


def drawn(rng: Any, ids: np.ndarray, odds: np.ndarray, count: int) -> Any:
    return rng.choice(ids, count, replace=False, p=odds / odds.sum()) if count else []


if __name__ == "__main__":
    times = np.random.default_rng(0).lognormal(0.5, 0.5, digits.CLIENTS)
    sampler = functools.partial(oort, seconds=times, size=10)
    digits.run(fed_avg_with_losses, sampler=sampler)
