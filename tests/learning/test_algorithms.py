"""Each algorithm against a loop written from its paper, and FedAdam against TFF."""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import ways
from tests.learning import regression
from tests.learning.regression import (
    COHORTS,
    DATA,
    SIZES,
    START,
    assert_close,
    batches,
    gradient,
)
from tff_xla import learning

IN_ORDER = {"batch_size": 4, "shuffle": False}


def rounds(process, cohorts=COHORTS):
    state = process.initialize()
    for cohort in cohorts:
        state, metrics = process.next(state, regression.population()[cohort])
        yield cohort, state, metrics


def local_sgd(w, client, rate, epochs=1, extra=lambda w: 0):
    for batch in batches(client) * epochs:
        w = w - rate * (gradient(w, *batch) + extra(w))
    return w


def by_size(values, cohort):
    return np.average(values, 0, [SIZES[client] for client in cohort])


@pytest.fixture(scope="module")
def fed_avg():
    return learning.fed_avg(regression.model(), optax.sgd(0.1), epochs=2, **IN_ORDER)


@pytest.mark.parametrize(
    "devices, chunk_size", [(2, 1), pytest.param(1, 3, marks=pytest.mark.slow)]
)
def test_fed_avg_is_algorithm_1_of_mcmahan(fed_avg, devices, chunk_size):
    with ways.compiled(devices, chunk_size):
        results = list(rounds(fed_avg))
    w = START
    for cohort, state, _ in results:
        w = by_size([local_sgd(w, client, 0.1, epochs=2) for client in cohort], cohort)
        assert_close(state.params, w)
    assert state.round == 3


def test_the_metrics_are_means_over_the_examples_before_each_step(fed_avg):
    errors = []
    for client in COHORTS[0]:
        w = START
        for x, y in batches(client) * 2:
            errors += list(x @ w - y)
            w = w - 0.1 * gradient(w, x, y)
    *_, metrics = next(rounds(fed_avg))
    assert metrics["examples"] == len(errors) == 20
    assert_close(metrics["loss"], np.mean(np.square(errors)) / 2)
    assert_close(metrics["error"], np.mean(np.abs(errors)))


@pytest.mark.parametrize("cohort", [["cat"], []])
def test_a_round_without_examples_leaves_the_weights(fed_avg, cohort):
    [(_, state, metrics)] = rounds(fed_avg, [cohort])
    np.testing.assert_array_equal(state.params, START)
    assert metrics["examples"] == 0 and np.isnan(metrics["loss"])


def test_no_round_after_the_first_compiles(fed_avg):
    run = rounds(fed_avg, COHORTS * 2)
    next(run)
    with ways.counting_compilations() as compilations:
        list(run)
    assert not compilations


def test_fed_avg_m_is_hsu_et_al_with_a_decay_and_momentum_at_the_clients():
    process = learning.fed_avg(
        regression.model(),
        lambda round: optax.sgd(0.1 * 0.5**round, momentum=0.5),
        optax.sgd(1.0, momentum=0.9),
        **IN_ORDER,
    )

    def local(w, client, rate):
        velocity = 0
        for batch in batches(client):
            velocity = 0.5 * velocity + gradient(w, *batch)
            w = w - rate * velocity
        return w

    w, v = START, 0
    for number, (cohort, state, _) in enumerate(rounds(process)):
        changes = [w - local(w, client, 0.1 * 0.5**number) for client in cohort]
        v = 0.9 * v + by_size(changes, cohort)
        w = w - v
        assert_close(state.params, w)


@pytest.mark.slow
def test_fed_yogi_is_algorithm_2_of_reddi_with_bias_correction():
    yogi = optax.yogi(0.1, b1=0.9, b2=0.99, eps=1e-3)
    process = learning.fed_avg(regression.model(), optax.sgd(0.1), yogi, **IN_ORDER)
    w, m, v = START, 0, 1e-6  # Where optax starts them.
    for t, (cohort, state, _) in enumerate(rounds(process), 1):
        delta = by_size([local_sgd(w, client, 0.1) - w for client in cohort], cohort)
        m = 0.9 * m + 0.1 * delta
        v = v - 0.01 * delta**2 * np.sign(v - delta**2)
        w = w + 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-3)
        assert_close(state.params, w)


def test_fed_prox_is_li_et_al():
    process = learning.fed_prox(
        regression.model(), optax.sgd(0.1), mu=0.7, epochs=2, **IN_ORDER
    )
    w = START
    for cohort, state, _ in rounds(process):
        pull = lambda own, w=w: 0.7 * (own - w)  # noqa: E731
        w = by_size([local_sgd(w, c, 0.1, 2, pull) for c in cohort], cohort)
        assert_close(state.params, w)


def test_fed_sgd_is_a_step_on_all_the_data_whatever_the_batches():
    process = learning.fed_sgd(regression.model(), optax.sgd(0.3), batch_size=None)
    w, state = START, process.initialize()
    nothing = np.zeros((0, 3)), np.zeros(0)
    for cohort in COHORTS[:2]:
        state, metrics = process.next(state, ([nothing, *batches(c)] for c in cohort))
        x, y = map(np.concatenate, zip(*map(DATA.get, cohort), strict=True))
        assert_close(metrics["loss"], np.mean((x @ w - y) ** 2) / 2)
        w = w - 0.3 * gradient(w, x, y)
        assert_close(state.params, w)


@pytest.fixture(scope="module")
def scaffold():
    optimizers = optax.sgd(0.1), optax.sgd(0.8)
    return learning.scaffold(
        regression.model(), *optimizers, population_size=5, epochs=2, **IN_ORDER
    )


def test_scaffold_is_algorithm_1_of_karimireddy_with_option_2(scaffold):
    x, c, variates = START, np.zeros(3), dict.fromkeys(SIZES, np.zeros(3))
    for cohort, state, _ in rounds(scaffold):
        moves, changes = [], []
        for i in filter(SIZES.get, cohort):
            y = local_sgd(x, i, 0.1, 2, lambda _, drift=c - variates[i]: drift)
            new = variates[i] - c + (x - y) / (2 * len(batches(i)) * 0.1)
            moves.append(y - x)
            changes.append(new - variates[i])
            variates[i] = new
        x = x + 0.8 * np.mean(moves, 0)
        c = c + len(changes) / 5 * np.mean(changes, 0)
        assert_close(state.params, x)
        assert_close(state.shared, c)
        assert_close(state.clients[SIZES], list(variates.values()))


def test_a_round_leaves_its_state_valid_and_fills_the_store_lazily(scaffold):
    (_, first, _), (_, second, _) = rounds(scaffold, COHORTS[:2])
    assert first.clients.ids == ("ann", "bob", "cat")
    again, _ = scaffold.next(first, regression.population()[COHORTS[1]])
    np.testing.assert_array_equal(again.params, second.params)


def test_scaffold_needs_distinct_ids_and_its_own_population(scaffold):
    with pytest.raises(ValueError, match="twice"):
        scaffold.next(scaffold.initialize(), regression.population()[["ann", "ann"]])
    with pytest.raises(TypeError, match="need ids"):
        scaffold.next(scaffold.initialize(), [[]])
    with pytest.raises(ValueError, match="`population_size` is 5"):
        learning.train(scaffold, [[]], rounds=1)


@pytest.mark.slow
def test_fed_adam_is_tffs():
    path = pathlib.Path(__file__).with_name("data") / "tff_fed_adam.json"
    record = json.loads(path.read_text())

    def loss(w, batch):
        logits = jnp.tanh(batch[0] @ w[0] + w[1]) @ w[2] + w[3]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
        return losses, {"accuracy": logits.argmax(-1) == batch[1]}

    weights = list(map(np.array, record["weights"]))
    model = learning.Model(loss, weights, tuple(record["clients"][0]))
    clients = [list(zip(*client, strict=True)) for client in record["clients"]]

    def tffs_epsilon(step):  # TFF adds it before the bias correction, optax after.
        return 1e-3 / jnp.sqrt(1 - 0.99 ** (step + 1))

    for epsilon, adam in {
        "0.0": optax.adam(0.05, 0.9, 0.99, eps=0),
        "0.001": optax.inject_hyperparams(optax.adam)(0.05, 0.9, 0.99, tffs_epsilon),
    }.items():
        process = learning.fed_avg(model, optax.sgd(0.1), adam, **IN_ORDER)
        state = process.initialize()
        for ids, want in zip(record["cohorts"], record["rounds"][epsilon], strict=True):
            state, metrics = process.next(state, [clients[i] for i in ids])
            jax.tree.map(assert_close, state.params, want["weights"])
            for name in "loss", "accuracy", "examples":
                assert_close(metrics[name], want[name])


def test_evaluation_overall_and_for_each_client(fed_avg):
    evaluation = learning.Evaluation(regression.model(), batch_size=4)
    state, population = fed_avg.initialize(), regression.population()
    errors = {client: abs(x @ START - y) for client, (x, y) in DATA.items()}
    overall = evaluation(state, population)
    assert overall["examples"] == 23
    assert_close(overall["error"], np.concatenate(list(errors.values())).mean())
    frame = evaluation.per_client(state, population[[5, "cat", "ann"]])
    assert frame["examples"].to_dict() == {5: 4, "cat": 0, "ann": 7}
    assert_close(frame["error"], [errors[5].mean(), np.nan, errors["ann"].mean()])


@pytest.mark.parametrize(
    "setting", [{"epochs": 0}, {"epochs": 1.5}, {"batch_size": 0}, {"mu": -1}]
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=f"`{next(iter(setting))}` must"):
        learning.fed_prox(
            regression.model(), optax.sgd(1), **{"mu": 1} | IN_ORDER | setting
        )
