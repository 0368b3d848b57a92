"""Metrics are those of all the examples, whatever the batches and the clients."""

import functools
import os

import jax
import numpy as np
import optax
import pytest

from tests.learning import metric_cases as cases
from tff_xla import learning

DRAWS = int(os.environ.get("METRIC_DRAWS", "3"))


def with_own_derivative(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, dx: jax.jvp(fn, x, dx))
    return wrapped


WRAPPERS = [lambda fn: fn, jax.jit, jax.checkpoint, with_own_derivative]


def model_of(chosen, batch, wrap=WRAPPERS[0]):
    def loss(w, batch):
        batch = batch | {"p": w * batch["p"]}
        metrics = {
            name: wrap(functools.partial(cases.computed, case))(batch)
            for name, case in chosen.items()
        }
        return (batch["p"] - batch["y"]) ** 2, metrics

    return learning.Model(loss, 1.0, batch)


def assert_as_numpy(metrics, chosen, batch):
    for name, case in chosen.items():
        want = cases.expected(case, batch)
        np.testing.assert_allclose(metrics[name], want, 2e-4, 2e-5, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
def test_drawn_metrics_batches_and_clients_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    n, size = int(rng.integers(6, 60)), int(rng.choice([1, 2, 3, 5, 8, 64]))
    batch, names = cases.columns(rng, n), rng.choice([*cases.EXACT], 5, False).tolist()
    chosen = {name: cases.EXACT[name] for name in names}
    model = model_of(chosen, batch, WRAPPERS[rng.integers(len(WRAPPERS))])
    owners = rng.integers(0, rng.integers(1, 9), n)
    clients = learning.population(
        batch, {k: np.flatnonzero(owners == k) for k in range(9)}
    )
    if seed % 2:
        process = learning.fed_avg(model, optax.sgd(0.0), batch_size=size)
        metrics = process.next(process.initialize(seed), clients)[1]
    else:
        metrics = learning.Evaluation(model, batch_size=size)(model, clients)
    assert metrics["examples"] == n
    assert_as_numpy(metrics, chosen, batch)


@pytest.fixture(scope="module")
def batch():
    return cases.columns(np.random.default_rng(0), 23)


@pytest.fixture(scope="module")
def clients(batch):
    return learning.population(batch, [0] * 9 + [1] * 14)


@pytest.mark.slow
def test_each_kind_of_metric_is_exact_overall_and_for_each_client(batch, clients):
    chosen = {name: case for name, case in cases.EXACT.items() if name != "by_len"}
    evaluation = learning.Evaluation(model_of(chosen, batch), batch_size=4)
    assert_as_numpy(evaluation(1.0, clients), chosen, batch)
    second = evaluation.per_client(1.0, clients).loc[1]
    assert_as_numpy(second, chosen, {k: x[9:] for k, x in batch.items()})


def test_a_python_number_is_a_metric_beside_a_function_of_sums():
    def loss(w, x):
        return w * x, {"size": len(x), "half": 0.5, "max": x.max()}

    model = learning.Model(loss, 0.0, [0.0])
    metrics = learning.Evaluation(model, batch_size=2)(model, [[1.0, 5.0, 2.0]])
    assert [metrics[name] for name in ("size", "half", "max")] == [3, 0.5, 5]


@pytest.mark.parametrize("name", cases.INEXACT)
def test_what_is_no_function_of_sums_is_found(name, batch):
    model = model_of({name: cases.INEXACT[name]}, batch)
    formulas = model._measures(training=False).formulas
    assert formulas[name].inexact and not formulas["loss"].inexact


def test_a_median_is_refused_unless_one_batch_has_all_the_examples(batch, clients):
    evaluation = learning.Evaluation(model_of({"mid": cases.INEXACT["median"]}, batch))
    with pytest.raises(ValueError, match=r"`mid`.*`sort`.*per_example"):
        evaluation(1.0, clients)
    want = [np.median(batch["p"][:9]), np.median(batch["p"][9:])]
    np.testing.assert_allclose(evaluation.per_client(1.0, clients)["mid"], want, 1e-6)
