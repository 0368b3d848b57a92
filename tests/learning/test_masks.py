"""Clients that train parts of the weights."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.learning import regression
from tests.learning.regression import SIZES, START, assert_close
from tff_xla import learning

MASKS = {"ann": [1, 1, 0], "bob": [1, 0, 0], "cat": [1, 1, 1], "dan": [1, 1, 1]}
MASKS = {client: np.array(mask, bool) for client, mask in MASKS.items()}
COHORTS = [["dan", "ann", "bob"], ["bob", "cat"], ["ann", "dan"]]


def trains_part(client):
    return client.train(optax.sgd(0.1), mask=client.values["mask"])


def made(step=trains_part, model=None, **options):
    options |= {"batch_size": 4, "shuffle": False, "values": {"mask": MASKS}}
    return learning.algorithm(model or regression.model(), step, **options)


trained = functools.partial(regression.trained_on, COHORTS)


def update(w, client):
    """Trains a model that has only the client's own features."""
    part, result = MASKS[client], np.full(3, np.nan)
    own = w[part]
    for x, y in regression.batches(client):
        own = own - 0.1 * regression.gradient(own, x[:, part], y)
    result[part] = w[part] - own
    return result


def test_a_coordinate_moves_only_by_those_who_trained_it():
    server = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1.0, momentum=0.5))
    aggregator = learning.zero_non_finite(learning.clip(0.2))
    process = made(server_optimizer=server, aggregator=aggregator)
    state, history = trained(process, 3)
    w, momentum = START.astype(float), np.zeros(3)
    for cohort in COHORTS:
        rows = {c: update(w, c) for c in cohort if SIZES[c]}
        scales = {c: min(1, 0.2 / np.nansum(x**2) ** 0.5) for c, x in rows.items()}
        for j in range(3):
            if own := [c for c in rows if MASKS[c][j]]:
                values = [rows[c][j] * scales[c] for c in own]
                mean = np.average(values, weights=[SIZES[c] for c in own])
                momentum[j] = 0.5 * momentum[j] + mean + 0.1 * w[j]
                w[j] -= momentum[j]
    assert_close(state.params, w)
    assert history.bytes_down == history.bytes_up == [24, 16, 20]
    assert set(history[0]) == {
        "round",
        "loss",
        "error",
        "examples",
        "clipped",
        "non_finite",
    }
    _, history = trained(process, 1, dropout=0.9)
    assert len(history.cohorts[0]) < 3 and history.bytes_down == [None]


def test_a_median_and_quantization_see_only_the_parts():
    state, history = trained(
        made(aggregator=learning.quantize(1, learning.median())), 1
    )
    dan, ann, bob = (update(START, client) for client in COHORTS[0])
    # With one bit, only a value between the extremes of its part is rounded.
    middle = np.arange(3) == np.argsort(dan)[1]
    possible = [
        START - np.nanmedian([np.where(middle, end, dan), ann, bob], 0)
        for end in (dan.min(), dan.max())
    ]
    assert any(np.allclose(state.params, w, atol=1e-6) for w in possible)
    assert history.bytes_up == [3 * (1 + 8)]


def test_a_mask_on_the_report_alone_limits_what_is_sent():
    def step(client):
        return learning.Report(jnp.ones(3), mask=client.values["mask"])

    state, history = trained(made(step), 2)
    assert_close(state.params, START - [2, 1, 1])
    assert (history.bytes_down, history.bytes_up) == ([36, 24], [24, 16])


def two_parts():
    def loss(w, x):
        return (w["shared"].sum() + w["own"].sum() - x) ** 2 / 2

    return learning.Model(loss, {"shared": np.ones(2), "own": np.ones(2)}, [0.0])


HALF = np.array([True, False])


@pytest.mark.parametrize(
    ("sent", "local"),
    [
        (None, {"own"}),
        ({"shared": HALF, "own": False}, {"own"}),
        (..., {"own", "shared"}),
    ],
)
def test_local_weights_change_in_the_part_that_was_trained(sent, local):
    def step(client):
        report = client.train(optax.sgd(0.5), mask={"shared": HALF, "own": HALF})
        return report if sent is ... else report._replace(mask=sent)

    process = learning.algorithm(
        two_parts(), step, batch_size=1, local=lambda path: path[0] in local
    )
    state, _ = learning.train(process, {"a": [6.0]}, rounds=1, progress=False)
    assert state.clients[["a"]][0]["local"]["params"]["own"].tolist() == [3, 1]


def test_momentum_stays_in_an_optimizer_of_several_parts():
    def step(client):
        ones = {"shared": jnp.ones(2), "own": jnp.ones(2)}
        mask = HALF | (client.round != 1)
        return learning.Report(ones, mask={"shared": mask, "own": mask})

    rules = {"shared": optax.sgd(1.0, momentum=0.5), "own": optax.sgd(1.0)}
    server = optax.partition(rules, {name: name for name in rules})
    process = learning.algorithm(
        two_parts(), step, batch_size=1, server_optimizer=server
    )
    state, _ = learning.train(process, [[0.0]], rounds=3, progress=False)
    assert state.params["shared"].tolist() == [1 - 1 - 1.5 - 1.75, 1 - 1 - 1.5]


def masked_by(mask):
    return {"step": lambda client: client.train(optax.sgd(0.1), mask=mask)}


def with_statistics():
    def loss(w, batch, state):
        return (batch[0] @ w - state) ** 2, {}, batch[1].mean()

    return learning.Model(loss, START, regression.DATA["ann"], state=0.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            masked_by(np.ones(2, bool)),
            r"shape \(2,\), where it must have the shape \(3,\)",
        ),
        (masked_by({"w": True}), "a pytree like the weights"),
        (masked_by(np.ones(3)), "must hold Booleans"),
        (
            {"aggregator": learning.private_mean(1.0, 1.0, 2)},
            "their number has no noise",
        ),
        (
            {"aggregator": learning.clip(1, learning.Aggregator(lambda *_: 0))},
            "`masks`",
        ),
    ],
)
def test_a_mistake_names_its_cause(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        made(**options)


def test_statistics_of_different_parts_are_not_averaged():
    with pytest.raises(ValueError, match="keeps statistics"):
        made(model=with_statistics())
