"""Steps of one's own, values, local weights, and FedBuff."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_xla
from tests.learning import regression
from tests.learning.regression import (
    DATA,
    SIZES,
    START,
    assert_close,
    batches,
    gradient,
)
from tff_xla import learning

PLAIN = {"batch_size": 4, "shuffle": False}


def sgd(w, client, rate=0.1, steps=None):
    own = batches(client)
    for batch in own if steps is None else (own * steps)[:steps]:
        w = w - rate * gradient(w, *batch)
    return w


def mean(weights):
    return np.average([*weights.values()], 0, [SIZES[client] for client in weights])


def one_round(process):
    return process.next(process.initialize(), regression.population())


def test_steps_go_round_the_data():
    process = learning.fed_avg(regression.model(), optax.sgd(0.1), steps=5, **PLAIN)
    state, metrics = one_round(process)
    assert_close(state.params, mean({i: sgd(START, i, steps=5) for i in DATA}))
    assert metrics["examples"] == sum(
        len(y) for i in DATA for _, y in (batches(i) * 5)[:5]
    )


def test_each_client_has_its_own_rate_and_budget():
    rates = {client: 0.02 * (i + 1) for i, client in enumerate(DATA)}
    budgets = dict(zip(DATA, [3, 0, 2, 1, 4], strict=True))
    process = learning.fed_avg(
        regression.model(),
        lambda rate, scale: optax.sgd(rate * scale),
        steps="budget",
        values={"rate": rates, "budget": budgets, "scale": 2.0},
        **PLAIN,
    )
    want = {i: sgd(START, i, 2 * rates[i], budgets[i]) for i in DATA if budgets[i]}
    assert_close(one_round(process)[0].params, mean(want))
    with pytest.raises(ValueError, match="'rate' has no client 'eve'"):
        process.next(process.initialize(), {"eve": []})


def test_metrics_of_any_shape_are_means_over_examples():
    def step(client):
        size = client.data.length
        return learning.Report(metrics={"table": jnp.eye(2) * size})

    state, metrics = one_round(learning.algorithm(regression.model(), step, **PLAIN))
    assert_close(metrics["table"], np.eye(2) * mean(SIZES))
    assert_close(state.params, START)


def trained(client):
    return client.train(optax.sgd(0.1))


@pytest.mark.parametrize(
    ("step", "server_step", "match"),
    [
        (lambda c: trained(c).params, None, "returns a `learning.Report`"),
        (
            lambda c: learning.Report({"w": c.params}),
            None,
            r"`Report.update` has nothing",
        ),
        (lambda c: learning.Report(c.params[:2]), None, r"\(2,\), where .* \(3,\)"),
        (lambda c: learning.Report(state=1.0), None, "client_state="),
        (lambda c: learning.Report(extra=1.0), None, "server_step"),
        (lambda c: c.train(optax.sgd(1), adjust=lambda *_: None), None, "adjust"),
        (lambda c: c.train(optax.sgd(1), steps="budget"), None, "no value 'budget'"),
        (lambda c: c.train(optax.sgd(1), epochs=c.round / 2), None, "round this one"),
        (trained, lambda state, update, extra: update, r"\(update, shared\)"),
        (trained, lambda state, update, extra: (update, 1.0), "`shared`"),
    ],
)
def test_a_mistake_in_a_step_is_named(step, server_step, match):
    with pytest.raises((TypeError, ValueError), match=match):
        learning.algorithm(regression.model(), step, server_step, **PLAIN)


def with_a_bias():
    def loss(params, batch, state):
        error = batch[0] @ params["w"] + params["own"]["bias"] - batch[1]
        return error**2 / 2, {}, {"seen": state["seen"] + len(batch[:1])}

    params = {"w": START, "own": {"bias": 0.0}}
    return learning.Model(loss, params, DATA["ann"], state={"seen": 0})


def test_local_weights_stay_with_each_client_and_measure_it():
    model, population = with_a_bias(), regression.population()
    decay = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(1.0))
    process = learning.fed_avg(
        model, optax.sgd(0.1), decay, local=lambda path: path != ("w",), **PLAIN
    )
    state, w, biases = process.initialize(), START, dict.fromkeys(DATA, 0.0)
    for cohort in regression.COHORTS:
        state, new = process.next(state, population[cohort])[0], {}
        for i in cohort:
            v = np.append(w, np.float64(biases[i]))
            for x, y in batches(i):
                v = v - 0.1 * gradient(v, np.c_[x, np.ones(len(y))], y)
            new[i], biases[i] = v[:3], v[3]
        w = mean(new) - 0.1 * w
    assert_close(state.params["w"], w)
    assert state.params["own"]["bias"] == 0 == state.model_state["seen"]
    [ann] = state.clients[["ann"]]
    assert_close(ann["local"]["params"]["own/bias"], biases["ann"])
    assert ann["local"]["model_state"]["seen"] == 4
    losses = learning.Evaluation(model).per_client(state, population[["ann", "dan"]])[
        "loss"
    ]
    want = [
        np.mean((DATA[i][0] @ w + biases[i] - DATA[i][1]) ** 2 / 2)
        for i in losses.index
    ]
    assert_close(losses, want)
    with pytest.raises(ValueError, match=r"none of the paths.*'own', 'bias'"):
        learning.fed_avg(model, optax.sgd(1), batch_size=1, local=lambda p: p == "w")


def test_evaluation_takes_plain_weights_and_fine_tunes():
    population, w = regression.population(), [1.0, 2.0, 3.0]
    x, y = DATA["dan"]
    plain = learning.Evaluation(regression.model())
    assert_close(
        plain(np.array(w), population[["dan"]])["loss"], np.mean((x @ w - y) ** 2 / 2)
    )
    tuning = learning.Evaluation(regression.model(), batch_size=16, personalize=trained)
    train = {"dan": list(zip(*DATA["ann"], strict=True)), "eve": []}
    tuned = w - 0.1 * gradient(np.array(w), *DATA["ann"])
    got = tuning(np.array(w), population[["dan"]], train=train)["loss"]
    assert_close(got, np.mean((x @ tuned - y) ** 2 / 2))
    with pytest.raises(ValueError, match="train="):
        tuning(np.array(w), population)


def scheduled(schedule, **options):
    def step(client):
        return client.train(optax.sgd(0.1), steps="steps")

    values = {"steps": {"ann": 0}}
    return learning.algorithm(
        regression.model(), step, schedule=schedule, values=values, **PLAIN, **options
    )


def test_a_schedule_gives_the_cohorts_their_values_and_metrics():
    def in_turns(seed, round):
        client = ["ann", "dan", 5][(seed + round) % 3]
        return [client], {"steps": {client: round + 1}}, {"turn": round}

    process = scheduled(in_turns, shared=np.zeros(100), shared_bytes=8)
    state, history = learning.train(process, regression.population(), rounds=2, seed=1)
    assert_close(state.params, sgd(sgd(START, "dan", steps=1), 5, steps=2))
    assert history.cohorts == [("dan",), (5,)] and process.cohort_ids(state) == ["ann"]
    assert [row["turn"] for row in history] == [0, 1]
    assert history.bytes_down == [START.nbytes + 8] * 2
    for option in {"dropout": 0.1}, {"cohort_size": 2}, {"sampler": lambda *_: [5]}:
        with pytest.raises(ValueError, match=r"schedule.* decides who takes part"):
            learning.train(process, regression.population(), rounds=1, **option)


@pytest.mark.parametrize(
    "values, message",
    [
        ({"steps": 1}, "mapping from ids"),
        ({"rate": {"ann": 1}}, "gave the value 'rate'"),
        ({"steps": {"ann": -1}}, "whole number from 0 on"),
        ({"steps": {"bob": 1}}, "has no client 'ann'"),
    ],
)
def test_a_schedules_values_are_checked(values, message):
    process = scheduled(lambda *_: (["ann"], values, {}))
    with pytest.raises(ValueError, match=message):
        process.next(process.initialize(), regression.population()[["ann"]])


@pytest.mark.parametrize("name", ["loss", "round"])
def test_a_schedules_metric_does_not_replace_another(name):
    process = scheduled(lambda *_: (["ann"], {}, {name: 0}))
    with pytest.raises(ValueError, match=f"schedule has the metric '{name}'"):
        process.next(process.initialize(), regression.population()[["ann"]])


def test_a_schedule_may_draw_its_ids_with_jax():
    process = scheduled(lambda *_: (jnp.array([5]), {"steps": {5: 2}}, {}))
    state, history = learning.train(process, regression.population(), rounds=1)
    assert history.cohorts == [(5,)]
    assert_close(state.params, sgd(START, 5, steps=2))


@pytest.mark.parametrize("result", [(["ann"], {}), ["ann", "bob", "dan"]])
def test_a_schedule_of_another_form_is_refused(result):
    process = scheduled(lambda *_: result)
    with pytest.raises(TypeError, match=r"returns `\(ids, values, metrics\)`"):
        process.cohort_ids(process.initialize())


def fed_buff(**options):
    return learning.fed_buff(
        regression.model(),
        optax.sgd(0.1),
        population=regression.population(),
        **options,
    )


def train(process, **options):
    return learning.train(process, regression.population(), progress=False, **options)


def test_fed_buff_without_staleness_is_fed_avg():
    state, history = train(
        fed_buff(buffer_size=3, concurrency=3, speeds=2.0, batch_size=4),
        rounds=4,
        seed=3,
    )
    fed_avg = learning.fed_avg(regression.model(), optax.sgd(0.1), batch_size=4)
    want, expected = train(fed_avg, rounds=4, cohort_size=3, seed=3)
    assert_close(state.params, want.params)
    assert (history.cohorts, history.bytes_down) == (
        expected.cohorts,
        expected.bytes_down,
    )
    assert [(row["time"], row["staleness"]) for row in history] == [
        (t / 2, 0) for t in (1, 2, 3, 4)
    ]


def test_fed_buff_follows_the_clock_and_resumes(tmp_path):
    durations = dict(zip(DATA, [1.0, 2.3, 3.1, 1.7, 9.9], strict=True))
    speeds = {i: 1 / d for i, d in durations.items()}
    process = fed_buff(
        buffer_size=1, concurrency=5, speeds=speeds, max_staleness=4, **PLAIN
    )
    versions, running = [START], {i: (d, 0) for i, d in durations.items()}
    for _ in range(24):
        client = min(running, key=running.get)
        time, version = running[client]
        age, start = len(versions) - 1 - version, versions[version]
        versions.append(
            versions[-1] + (age <= 4) * (sgd(start, client) - start) / np.sqrt(1 + age)
        )
        running[client] = time + durations[client], len(versions) - 1
    state, history = train(process, rounds=24)
    assert_close(state.params, versions[-1])
    assert history[-1]["time"] == pytest.approx(time)
    assert any(row["too_stale"] for row in history)
    train(process, rounds=7, checkpoints=tmp_path)
    resumed, _ = train(process, rounds=24, checkpoints=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, resumed, state)
    with pytest.raises(ValueError, match="schedule decides"):
        process.next(state, tff_xla.Population({"ann": [], "bob": []}))


def test_a_servers_metric_does_not_replace_the_historys_round():
    def server_step(state, update, extra):
        return update, state.shared, {"round": 7}

    process = learning.algorithm(regression.model(), trained, server_step, **PLAIN)
    with pytest.raises(ValueError, match="its own `round`"):
        learning.train(process, regression.population(), rounds=1)
