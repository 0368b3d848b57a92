"""Each aggregator against NumPy, on clients whose updates are given."""

import federated_language as fl
import jax
import numpy as np
import optax
import pytest
from scipy import stats

import tff_xla
from tests.learning import regression
from tests.learning.regression import assert_close
from tff_xla import learning

UPDATES = np.random.default_rng(0).normal(size=(6, 5)) * np.c_[[1, 3, 0.1, 2, 0.5, 9]]
WEIGHTS = np.array([1, 3, 2, 1, 4, 0])  # The last client has no data.
NORMS = np.linalg.norm(UPDATES, axis=1)


class Rounds:
    """FedSGD on a linear loss, so that a client's update is the row that it holds."""

    def __init__(self, aggregator, size=5):
        def loss(w, rows):
            return rows[:, :2] @ w["a"] + rows[:, 2:] @ w["b"]

        self.zeros = {"a": np.zeros(2), "b": np.zeros(size - 2)}
        model = learning.Model(loss, self.zeros, np.zeros((1, size)))
        self.process = learning.fed_sgd(
            model, optax.sgd(1.0), batch_size=1, aggregator=aggregator
        )
        self.state = self.process.initialize()

    def __call__(self, updates=UPDATES, weights=WEIGHTS):
        clients = [[u] * w for u, w in zip(updates, weights, strict=True)]
        state = self.state._replace(params=self.zeros)
        self.state, metrics = self.process.next(state, clients)
        return -np.concatenate(jax.tree.leaves(self.state.params)), metrics


def clipped(norm):
    return UPDATES * np.minimum(1, norm / NORMS)[:, None]


def with_one(value):
    updates = UPDATES.copy()
    updates[1, 3] = value
    return updates


@pytest.mark.slow
def test_the_median_of_odd_and_even_counts_and_of_none():
    run = Rounds(learning.median())
    assert_close(run()[0], np.median(UPDATES[:5], 0))
    assert_close(
        run(weights=[1, 3, 2, 0, 4, 0])[0], np.median(UPDATES[[0, 1, 2, 4]], 0)
    )
    assert_close(run(with_one(np.nan))[0], np.median(with_one(np.inf)[:5], 0))
    assert not run(weights=[0] * 6)[0].any()
    assert not run([], [])[0].any()


@pytest.mark.slow
def test_the_trimmed_mean_is_scipys():
    updates = np.random.default_rng(1).normal(size=(11, 5))
    run = Rounds(learning.trimmed_mean(0.3))
    for count in 9, 10, 11:
        got, _ = run(updates, [1] * count + [0] * (11 - count))
        assert_close(got, stats.trim_mean(updates[:count], 0.3))


def test_zeroing_and_clipping_compose():
    run = Rounds(learning.zero_non_finite(learning.clip(2.0, learning.clip(1.0))))
    got, metrics = run()
    assert_close(got, np.average(clipped(1), 0, WEIGHTS))
    assert metrics["clipped"] == sum(NORMS[:5] > 2) == 2
    assert metrics["inner_clipped"] == sum(NORMS[:5] > 1)
    for value in np.nan, -np.inf:
        got, metrics = run(with_one(value))
        assert_close(got, np.average(clipped(1), 0, [1, 0, 2, 1, 4, 0]))
        assert metrics["non_finite"] == 1


@pytest.mark.parametrize("private", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_adaptive_clipping_is_algorithm_1_of_andrew(private):
    settings = {"quantile": 0.7, "learning_rate": 0.9}
    run = Rounds(
        learning.private_mean(0, 0.3, 5, **settings)
        if private
        else learning.adaptive_clip(0.3, learning.mean(weighted=False), **settings)
    )
    norm = 0.3
    for _ in range(8):
        got, metrics = run()
        assert_close(metrics["clip_norm"], norm)
        assert_close(got, clipped(norm)[:5].mean(0))
        norm *= np.exp(-0.9 * (np.mean(NORMS[:5] <= norm) - 0.7))


@pytest.mark.slow
def test_quantization_is_suresh_et_als_and_each_client_rounds_on_its_own():
    run = Rounds(learning.quantize(2), size=4002)
    update = np.r_[7, 7, -1, 5, np.tile([-0.5, 4], 1999)]
    got, _ = run([update, update], [1, 0])
    assert got[:4].tolist() == [7, 7, -1, 5]
    for values, low, share in (got[4::2], -1, 0.25), (got[5::2], 3, 0.5):
        assert set(values) == {low, low + 2}
        assert stats.binomtest(sum(values > low), 1999, share).pvalue > 1e-3
    assert set(run([update, update], [1, 1])[0][5::2]) == {3, 4, 5}


def test_the_private_mean_has_no_weights_a_fixed_denominator_and_no_nan():
    run = Rounds(learning.private_mean(0, 2.0, cohort_size=8))
    assert_close(run()[0], clipped(2)[:5].sum(0) / 8)
    assert_close(run(with_one(np.nan))[0], clipped(2)[[0, 2, 3, 4]].sum(0) / 8)
    others = clipped(2)[[0, 2, 3, 4]].sum(0)
    assert_close(run(with_one(1e30))[0], (others + 2 * np.eye(5)[3]) / 8)


def test_a_huge_finite_update_is_clipped_to_the_norm():
    run = Rounds(learning.clip(2.0))
    for size in 1e-30, 1e3, 1e12, 1e13, 1e20, 6e37:
        got, metrics = run([size * np.array([3, 0, -4, 0, 0])], [1])
        length = min(2, 5 * size)
        np.testing.assert_allclose(got / length, [0.6, 0, -0.8, 0, 0], rtol=1e-5)
        assert metrics["clipped"] == (size > 1)


@pytest.mark.slow
def test_the_noise_has_its_scale_and_is_new_in_each_round_even_of_no_clients():
    run = Rounds(learning.private_mean(1.5, 2.0, cohort_size=10), size=20_000)
    nothing = np.zeros((1, 20_000))
    draws = np.array([run(nothing, [1])[0], run(nothing, [1])[0], run([], [])[0]])
    np.testing.assert_allclose(np.cov(draws / 0.3), np.eye(3), atol=0.04)
    assert len(set(draws[0, :4])) == 4  # The two tensors have different keys.


@pytest.mark.slow
def test_an_adaptive_norm_is_paid_for_with_noise_on_the_count_and_the_sum():
    aggregator = learning.private_mean(
        1.6, 1.0, 10, quantile=0.5, learning_rate=0.1, count_stddev=1
    )
    run, noises, norms = Rounds(aggregator, size=100), [], []
    for _ in range(300):  # One update is within any norm and one beyond it.
        got, metrics = run(np.eye(100)[[0, 0]] * np.c_[[0, 1e6]], [1, 1])
        norms.append(float(metrics["clip_norm"]))
        noises.append(got[1:] * 10 / norms[-1])
    assert np.std(noises) == pytest.approx((1.6**-2 - 2**-2) ** -0.5, rel=0.02)
    assert np.std(np.diff(np.log(norms)) / 0.1 * 10) == pytest.approx(1, rel=0.15)
    assert run.process.settings["noise_multiplier"] == 1.6


def test_epsilon_is_the_renyi_bound_of_the_sampled_gaussian():
    orders = np.arange(2, 64)  # Mironov et al. (2019), for whole orders.
    moments = [
        sum(stats.binom.pmf(k, a, 0.01) * np.exp((k * k - k) / 8) for k in range(a + 1))
        for a in orders
    ]
    renyi = 1000 * np.log(moments) / (orders - 1)
    bounds = renyi + np.log1p(-1 / orders) - np.log(1e-5 * orders) / (orders - 1)
    got = learning.epsilon(
        2.0, rounds=1000, cohort_size=100, population_size=10_000, delta=1e-5
    )
    assert got == pytest.approx(bounds.min(), rel=1e-6)


def test_what_would_break_the_privacy_is_refused():
    private, sgd = learning.clip(1, learning.private_mean(1, 1, 10)), optax.sgd(1)
    with pytest.raises(ValueError, match="without noise"):
        learning.adaptive_clip(1, private)
    with pytest.raises(ValueError, match="spends all"):
        learning.private_mean(1, 1, 10, quantile=0.5)
    stateful = learning.Model(lambda w, x, state: (w, {}, state), 0.0, [1], state=0.0)
    with pytest.raises(ValueError, match="would leak"):
        learning.fed_avg(stateful, sgd, batch_size=1, aggregator=private)
    with pytest.raises(ValueError, match="would leak"):
        learning.scaffold(
            regression.model(), sgd, population_size=5, batch_size=1, aggregator=private
        )
    run = Rounds(private)
    with pytest.raises(ValueError, match="twice"):
        run.process.next(run.state, tff_xla.Population([[]])[[0, 0]])


@pytest.mark.slow
def test_an_aggregator_of_ones_own():
    def aggregate(state, updates, weights, keys):
        return state, fl.federated_max(updates), {"lightest": fl.federated_min(weights)}

    got, metrics = Rounds(learning.Aggregator(aggregate))(UPDATES[:2], [2, 3])
    assert_close(got, UPDATES[:2].max(0))
    assert metrics["lightest"] == 2
