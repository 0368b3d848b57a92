"""Metrics that are arrays, and a loss that is not finite."""

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.learning import regression
from tff_xla import learning

ROWS = np.ones((4, 1), np.float32)


@pytest.mark.slow
def test_array_metrics_keep_their_shape(tmp_path):
    def loss(w, y):
        hot = jax.nn.one_hot(y, 2)
        confusion = hot[:, :, None] * hot[:, None, :]
        return w * y, {
            "rows": confusion,
            "mean": confusion.mean(0),
            "shares": hot.mean(0),
            "last": hot.T,
            "squeezed": hot.squeeze(),
        }

    model = learning.Model(loss, 0.0, np.zeros(1, np.int32))
    clients = [np.array([0, 0, 0], np.int32), np.array([1], np.int32)]
    evaluation = learning.Evaluation(model, batch_size=2)
    state, history = learning.train(
        learning.fed_avg(model, optax.sgd(1.0), batch_size=2, shuffle=False),
        clients,
        rounds=1,
        evaluate=lambda state: evaluation(state, clients),
        checkpoints=tmp_path,
        progress=False,
    )
    for prefix in "", "eval_":
        for name in "rows", "mean":
            assert history[0][prefix + name] == [[0.75, 0], [0, 0.25]]
        for name in "shares", "last", "squeezed":
            assert history[0][prefix + name] == [0.75, 0.25]
    frame = evaluation.per_client(state, clients)
    assert [x.tolist() for x in frame["shares"]] == [[1, 0], [0, 1]]


@pytest.mark.parametrize("length", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_a_metric_for_each_token_is_a_mean_over_tokens(length):
    def loss(w, t):
        return w * t, {"ones": t == 1, "hot": jax.nn.one_hot(t, 2)}

    model = learning.Model(loss, 0.0, fl.TensorType(np.int32, [None, length]))
    process = learning.fed_sgd(model, optax.sgd(1.0), batch_size=None)
    _, metrics = process.next(process.initialize(), [[np.array([[0, 1, 1]], np.int32)]])
    assert metrics["ones"].shape == ()
    regression.assert_close(metrics["ones"], 2 / 3)
    want = [1 / 3, 2 / 3] if length is None else [[1, 0], [0, 1], [0, 1]]
    regression.assert_close(metrics["hot"], want)


@pytest.fixture(scope="module")
def model():
    def loss(w, batch):
        return jnp.where(batch["y"] > 0, batch["x"] @ w, 0)

    return learning.Model(loss, np.ones(1), {"x": ROWS, "y": ROWS[:, 0]})


@pytest.fixture(scope="module")
def process(model):
    return learning.fed_avg(model, optax.sgd(1.0), batch_size=4, shuffle=False)


def client(x=1.0, y=1.0):
    return [{"x": np.full(1, x, np.float32), "y": np.float32(y)}] * 2


def only_warning(caught):
    [message] = [str(w.message) for w in caught if w.category is RuntimeWarning]
    return message


@pytest.mark.parametrize(
    "bad, subject",
    [
        (client(np.nan), "loss in round 1"),
        (client(np.inf), "loss in round 1"),
        (client(np.nan, 0), "weights after round 1"),
    ],
)
def test_non_finite_data_are_named_once(process, bad, subject, recwarn):
    learning.train(process, {"ann": client(), "bob": bad}, rounds=3, progress=False)
    message = only_warning(recwarn)
    assert subject in message and "in `batch['x']` of client 'bob'." in message


@pytest.mark.slow
def test_data_that_spoil_only_the_weights_are_named_a_round_later(process, recwarn):
    state = process.initialize()
    for cohort in {"ann": client()}, {"bob": client(np.nan, 0)}, *[{5: client()}] * 4:
        state, _ = process.next(state, cohort)
    assert "client 'bob'" in only_warning(recwarn)


def test_divergence_is_not_blamed_on_the_data(process, recwarn):
    learning.train(process, [client(1e30)], rounds=3, progress=False)
    assert "learning rate" in only_warning(recwarn)


@pytest.mark.slow
def test_evaluation_names_non_finite_data_but_not_empty_clients(
    model, process, recwarn
):
    evaluation, state = learning.Evaluation(model), process.initialize()
    process.next(state, [[]])
    evaluation.per_client(state, [client(), [], client(np.nan, 0)])
    evaluation(state, [client(), client(np.nan)])
    assert "`batch['x']` of client 1" in only_warning(recwarn)


@pytest.mark.slow
def test_a_column_of_errors_is_a_number():
    model = learning.Model(lambda w, x: ((w * x).mean(), {"size": 2 * x}), 0.0, ROWS)
    process = learning.fed_avg(model, optax.sgd(1.0), batch_size=2, shuffle=False)
    assert f"{process.next(process.initialize(), [ROWS])[1]['size']:.1f}" == "2.0"
