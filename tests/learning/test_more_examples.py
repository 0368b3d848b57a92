"""FedDF, Oort, q-FedAvg, k-means, vertical learning and NIID-Bench, as plain loops."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests.learning.test_examples import (
    COHORTS,
    DATA,
    FOLDER,
    RATE,
    Plain,
    assert_close,
    present,
    trained,
    weighted,
)
from tff_xla import learning

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::tff_xla.FallbackWarning"),
]


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER.parent)
    monkeypatch.syspath_prepend(FOLDER)  # Both have a `digits.py`.


def test_q_fed_avg():
    p, q = Plain(), 2.0
    w = p.start
    for cohort in map(present, COHORTS):
        deltas, h = 0, 0
        for i in cohort:
            step, loss = (w - p.sgd(w, i)) / RATE, float(p.loss(w, DATA[i]))
            deltas += loss**q * step
            h += q * loss ** (q - 1) * step @ step + loss**q / RATE
        w = w - deltas / h
    process = importlib.import_module("q_fed_avg").q_fed_avg(
        p.model, q=q, shuffle=False
    )
    assert_close(trained(process).params, w)


def test_k_means():
    clients = [x for x, _ in DATA]
    points = np.concatenate(clients)
    centres = np.r_[points[:3], np.full((1, 64), 9, np.float32)]  # One gets no point.
    process = importlib.import_module("k_means").k_means(centres)
    state, history = learning.train(process, clients, rounds=3, progress=False)
    for row in history:
        squares = np.array([((points - c) ** 2).sum(1) for c in centres])
        assert row["loss"] == pytest.approx(squares.min(0).mean(), rel=1e-5)
        for j in np.unique(nearest := squares.argmin(0)):
            centres[j] = points[nearest == j].mean(0)
    assert_close(state.params, centres.ravel())


def test_vertical_learning_is_sgd_on_the_joined_features():
    (x, y), rng, cuts = DATA[0], np.random.default_rng(0), [1, 21]
    body, head = rng.normal(0, 0.2, (64, 8)), rng.normal(0, 0.2, (8, 10))
    parties = tff_xla.Population([[*enumerate(b.T)] for b in np.split(x, cuts, 1)])
    own = [np.pad(w, ((0, 43 - len(w)), (0, 0))) for w in np.split(body, cuts)]
    step, top = importlib.import_module("vertical").vertical(37, own[0], head, 5), head
    for rows in rng.integers(37, size=(3, 5)):
        own, top, _ = step(parties, own, top, rows, y[rows])
        hidden = np.tanh(x[rows] @ body)
        odds = np.exp(hidden @ head)
        error = (odds / odds.sum(1, keepdims=True) - np.eye(10)[y[rows]]) / 5
        body = body - RATE * x[rows].T @ (error @ head.T * (1 - hidden**2))
        head = head - RATE * hidden.T @ error
    assert_close([w[:n] for w, n in zip(own, [1, 20, 43], strict=True)], body.ravel())
    assert_close(top, head.ravel())


@pytest.mark.parametrize("name", ["SCAFFOLD", "FedNova"])
def test_the_forms_that_niid_bench_has_under_momentum(name):
    clients = [np.float32(x[:, 0] * len(x)) for x, _ in DATA if len(x)]
    sizes, w, c, own = [*map(len, clients)], 1.0, 0.0, np.zeros(len(clients))
    for _ in range(3):
        moves, counts, steps = np.zeros((3, len(clients)))
        for i, x in enumerate(clients):
            v, velocity, count = w, 0, 0
            for batch in 2 * np.split(x, range(16, len(x), 16)):
                velocity = 0.9 * velocity + v - batch.mean() + 1e-5 * v
                v -= 0.01 * (velocity + c - own[i])
                count = 0.9 * count + 1
                counts[i], steps[i] = counts[i] + count, steps[i] + 1
            moves[i] = w - v
        if name == "SCAFFOLD":
            new = own - c + moves / (0.01 * steps)
            c, own = c + np.average(new - own, weights=sizes), new
        else:
            moves *= np.average(counts, weights=sizes) / counts
        w -= np.average(moves, weights=sizes)
    model = learning.Model(lambda w, x: (w - x) ** 2 / 2, 1.0, [0.0])
    make = importlib.import_module("niid_bench").ALGORITHMS[name]
    process = make(model, batch_size=16, epochs=2, shuffle=False)
    assert_close(
        learning.train(process, clients, rounds=3, progress=False)[0].params, w
    )


def test_niid_bench_prints_its_cells_beside_the_published(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(tff_xla, "set_sync_local_xla_execution_context", lambda: None)
    y = np.arange(200) % 10
    x = np.zeros((200, 28, 28), np.uint8)  # All get one label, which a tenth have.
    np.savez(path := tmp_path / "data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    example = importlib.import_module("niid_bench")
    options = "--partitions classes-1 iid --algorithms FedAvg --rounds 1 --epochs 1"
    example.main([str(path), *options.split()])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[2:4]] == [
        ["classes-1", "FedAvg", "1", "10.00", "28.39", "±", "17.09"],
        ["iid", "FedAvg", "1", "10.00", "89.23", "±", "0.45"],
    ]
    for partition in example.PARTITIONS.values():
        assert sorted(np.concatenate([*partition(y, seed=1).values()])) == [*range(200)]


def test_fed_df():
    p, public = Plain(), np.random.default_rng(1).random((3, 8, 64), np.float32)

    def logits(w, x):
        return jnp.tanh(x @ p.unravel(w)["body"]) @ p.unravel(w)["head"]

    @jax.jit
    @jax.grad
    def slope(w, x, teacher):
        logs = jax.nn.log_softmax(teacher), jax.nn.log_softmax(logits(w, x))
        return jnp.sum(jnp.exp(logs[0]) * (logs[0] - logs[1])) / len(x)

    w = p.start
    for cohort in map(present, COHORTS):
        models = {i: p.sgd(w, i) for i in cohort}
        w, m, v = weighted(models), 0, 0
        for t, x in enumerate(public):
            g = np.asarray(
                slope(w, x, np.mean([logits(u, x) for u in models.values()], 0))
            )
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            rate = 1e-3 * (1 + np.cos(np.pi * t / 3)) / 2
            w = w - rate * m / (1 - 0.9 ** (t + 1)) / (
                np.sqrt(v / (1 - 0.999 ** (t + 1))) + 1e-8
            )
    process = importlib.import_module("fed_df").fed_df(p.model, public, shuffle=False)
    assert_close(trained(process, [*COHORTS, [2] * 6]).params, w)


def test_oort_equals_its_plain_loop_though_it_is_resumed(tmp_path):
    p, seconds = Plain(), np.array([1.0, 0.5, 1.0, 3.0, 2.5, 1.5, 6.0])
    w, utility, last, gains, deadline, cohorts = p.start, {}, {}, [], 2.0, []
    for round in range(1, 19):
        if round % 5 == 1 and round > 10 and sum(gains[-10:-5]) > sum(gains[-5:]):
            deadline += 2.0
        score = {}
        for i in sorted(last):
            score[i] = utility[i] + np.sqrt(0.1 * np.log(round) / last[i])
            if seconds[i] > deadline:
                score[i] *= (deadline / seconds[i]) ** 2
        speeds = {i: 1 / seconds[i] for i in range(7) if i not in last}
        explored = 4 if round == 1 else min(1, len(speeds))
        least = 0.95 * sorted(score.values())[explored - 4] if score else 0
        best = {i: x for i, x in score.items() if x >= least}
        rng, cohort = np.random.default_rng([0, round]), []
        for odds, count in (best, 4 - explored), (speeds, explored):
            if count:
                shares = np.array([*odds.values()]) / sum(odds.values())
                cohort += rng.choice([*odds], count, False, shares).tolist()
        models = {}
        for i in cohort:
            losses = []

            def gradient(v, batch, losses=losses):
                losses.extend(
                    float(p.loss(v, (x[None], y[None])))
                    for x, y in zip(*batch, strict=True)
                )
                return p.grad(v, batch)

            models[i], last[i] = p.sgd(w, i, gradient), round
            utility[i] = np.sqrt(len(losses) * np.sum(np.square(losses)))
        gains.append(sum(utility[i] for i in cohort))
        cohorts.append(tuple(cohort))
        w = weighted(models)

    example = importlib.import_module("oort")
    process = example.fed_avg_with_losses(p.model, shuffle=False)
    for rounds in 7, 18:
        state, history = learning.train(
            process,
            [[*zip(*x, strict=True)] for x in DATA],
            rounds=rounds,
            sampler=functools.partial(example.oort, seconds=seconds, size=4),
            checkpoints=tmp_path,
            progress=False,
        )
    assert history.cohorts == cohorts and deadline > 2 and len(last) == 7
    assert_close(state.params, w)
