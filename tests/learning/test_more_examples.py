"""FedDF, Oort, q-FedAvg, k-means, vertical learning and NIID-Bench, as plain loops."""

import importlib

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
