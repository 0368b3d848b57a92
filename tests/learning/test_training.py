"""The loop: its cohorts, its history and its plot."""

import collections

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from matplotlib import pyplot

import tff_xla
from tff_xla import learning

CLIENTS = dict.fromkeys("abcdefghij", 0)


class Recording:
    """A process whose state is the cohorts so far."""

    def initialize(self, seed):
        return []

    def next(self, state, cohort):
        return [*state, cohort.ids], {"loss": np.float32(len(state)), "examples": 1}


def cohorts(process, rounds=2000, **settings):
    return learning.train(process, CLIENTS, rounds=rounds, progress=False, **settings)[
        0
    ]


def test_cohorts_are_uniform_without_replacement_and_follow_the_seed():
    drawn = cohorts(Recording(), cohort_size=3)
    assert {len(set(cohort)) for cohort in drawn} == {3}
    counts = collections.Counter(client for cohort in drawn for client in cohort)
    np.testing.assert_allclose([counts[client] for client in CLIENTS], 600, atol=80)
    assert cohorts(Recording(), 9, cohort_size=3) == drawn[:9]
    assert cohorts(Recording(), 9, cohort_size=3, seed=1) != drawn[:9]
    assert cohorts(Recording(), 1) == [tuple(CLIENTS)]
    with pytest.raises(ValueError, match="`cohort_size` is 11"):
        cohorts(Recording(), cohort_size=11)


def test_under_privacy_each_client_joins_on_its_own():
    class Private:
        def initialize(self, seed):
            return learning.private_mean(1.0, 1.0, 3).initialize(None)

        def next(self, state, cohort):
            return state, {}

    options = {"rounds": 2000, "cohort_size": 3, "progress": False}
    drawn = learning.train(Private(), CLIENTS, **options)[1].cohorts
    joined = np.array([[client in cohort for client in CLIENTS] for cohort in drawn])
    np.testing.assert_allclose(joined.mean(0), 0.3, atol=0.04)
    np.testing.assert_allclose(np.cov(joined.T), 0.21 * np.eye(10), atol=0.02)
    assert joined.sum(1).var() == pytest.approx(2.1, rel=0.1)


def test_the_history_goes_into_pandas_and_a_plot(capsys):
    _, history = learning.train(
        Recording(),
        CLIENTS,
        rounds=5,
        evaluate=lambda state: {"loss": jnp.asarray(-len(state)), "$f_$": 1},
        evaluate_every=2,
    )
    assert "5/5" in capsys.readouterr().err
    assert pd.DataFrame(history)["round"].tolist() == [1, 2, 3, 4, 5]
    assert history.to_pandas().eval_loss.dropna().to_dict() == {2: -2, 4: -4, 5: -5}
    figure = history.plot()
    figure.canvas.draw()
    assert [axes.get_title() for axes in figure.axes] == ["loss", "$f_$"]
    training, evaluation = figure.axes[0].lines
    assert training.get_xydata().tolist() == [[n + 1, n] for n in range(5)]
    assert evaluation.get_xydata().tolist() == [[2, -2], [4, -4], [5, -5]]
    pyplot.close(figure)
    with pytest.raises(ValueError, match="the metrics are"):
        history.plot("accuracy")


@pytest.mark.slow
@pytest.mark.parametrize("value", [1.0, np.nan])
def test_a_round_that_fails_a_deferred_check_is_not_saved(value, tmp_path, compiled):
    mean = learning.mean()

    def aggregate(state, updates, weights, keys):
        counts = fl.federated_map(tff_xla.computation(lambda w: jnp.int32(w)), weights)
        state, update, _ = mean.aggregate(state, updates, weights, keys)
        return state, update, {"count": fl.federated_secure_sum(counts, 3)}

    x = np.full((4, 2), value, np.float32)
    process = learning.fed_avg(
        learning.Model(lambda w, x: (x @ w) ** 2, np.ones(2, np.float32), x),
        optax.sgd(0.1),
        batch_size=2,
        shuffle=False,
        aggregator=learning.Aggregator(initialize=mean.initialize, aggregate=aggregate),
    )
    options = {"checkpoints": tmp_path, "checkpoint_every": 1, "progress": False}
    with pytest.raises(ValueError, match="On client 0"), tff_xla.deferred_checks():
        learning.train(process, [x], rounds=2, **options)
    assert not list(tmp_path.glob("round_*"))
