"""Samplers that read the history or the state."""

import copy

import numpy as np
import optax
import pytest

from tff_xla import learning

DATA = {"ann": [1.0, 2.0], "bob": [9.0], "cat": [-4.0, 0.5, 3.0], "dan": [6.0]}


def fed_sgd(**options):
    model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 0.0, [0.0])
    return learning.fed_sgd(model, optax.sgd(0.5), batch_size=4, **options)


def train(process, **options):
    return learning.train(process, DATA, progress=False, **options)


def test_a_sampler_sees_the_same_whether_or_not_the_run_was_resumed(tmp_path):
    process, seen = fed_sgd(), {}

    def by_history(round, rng, history):
        seen[round] = copy.deepcopy((history, history.cohorts, history.bytes_up))
        total = sum(x for row in history for x in row.values())
        return np.random.default_rng(int(total * 1e6)).choice([*DATA], 2, replace=False)

    options = {
        "sampler": by_history,
        "evaluate": lambda state: {"size": abs(state.params)},
        "evaluate_every": 2,
    }
    state, whole = train(process, rounds=7, **options)
    want = {i + 1: (whole[:i], whole.cohorts[:i], [8] * i) for i in range(7)}
    assert seen == want and len(set(whole.cohorts)) > 2

    first, start = train(process, rounds=3, checkpoints=tmp_path / "a", **options)
    assert "eval_size" in start[-1] and "eval_size" not in whole[2]
    for more in {"checkpoints": tmp_path / "a"}, {"state": first, "history": start}:
        seen.clear()
        resumed, history = train(process, rounds=7, **options, **more)
        assert resumed.params == state.params and history.cohorts == whole.cohorts
        assert history[3:] == whole[3:] and seen.items() <= want.items()

    with pytest.raises(ValueError, match="`state` comes without that of its 3 rounds"):
        train(process, rounds=7, state=first, **options)
    with pytest.raises(ValueError, match="ends with round 7, but the state has had 3"):
        train(process, rounds=7, state=first, history=whole)
    other = {"sampler": lambda round, rng, history: ["ann"]}
    with pytest.raises(ValueError, match="its sampler gave another cohort for round 1"):
        train(process, rounds=8, checkpoints=tmp_path / "a", **other)
    # The rounds of a history that was passed in are not this sampler's.
    train(
        process,
        rounds=4,
        state=first,
        history=start,
        checkpoints=tmp_path / "b",
        **other,
    )
    history = train(process, rounds=5, checkpoints=tmp_path / "b", **other)[1]
    assert history.cohorts == [*start.cohorts, ("ann",), ("ann",)]

    def farthest(round, rng, *, state):
        return [max(DATA, key=lambda i: abs(np.mean(DATA[i]) - state.params))]

    w = 0.0
    for _ in range(5):
        w = (w + max(map(np.mean, DATA.values()), key=lambda x, w=w: abs(x - w))) / 2
    for rounds in 2, 5:
        last, _ = train(
            process, rounds=rounds, sampler=farthest, checkpoints=tmp_path / "c"
        )
    assert last.params == pytest.approx(w)
    with pytest.raises(TypeError, match=r"sampler\(round, rng, history\)"):
        train(process, rounds=1, sampler=lambda round, history: ["ann"])


def test_a_private_run_refuses_a_sampler_that_could_read_the_clients():
    process = fed_sgd(aggregator=learning.private_mean(1.0, 1.0, cohort_size=1))
    for sampler in (lambda _, rng, history: 1 / 0), (lambda _, rng, state=None: 1 / 0):
        with pytest.raises(ValueError, match="ε would not hold"):
            train(process, rounds=1, sampler=sampler)
