"""Each client's report at the server, and the states that the server gives back."""

import functools

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests import ways
from tests.learning import regression
from tests.learning.regression import DATA, SIZES, START, assert_close
from tff_xla import learning

NUMBERS = {client: number for number, client in enumerate(SIZES)}


def sends_gradient(client):
    report = client.full_gradient()
    return report._replace(update=None, each=report.update)


def made(server_step, client_step=sends_gradient, **options):
    return learning.algorithm(
        regression.model(), client_step, server_step, batch_size=4, **options
    )


def gradient(w, client):
    return regression.gradient(w, *DATA[client]) if SIZES[client] else 0 * w


def test_the_step_gets_the_cohort_in_its_order_and_gives_states(tmp_path):
    def server_step(state, update, extra, each, number):
        ranks = jnp.argsort(jnp.argsort(jnp.linalg.norm(each, axis=1)))
        metrics = {"size": len(each), "mean": each.mean(0), "numbers": number}
        return jnp.median(each, 0) / 4, None, metrics, {"rank": ranks + 10 * number}

    process = made(server_step, client_state={"rank": -1}, values={"number": NUMBERS})
    cohorts = [["dan", "ann", 5], [5, "cat", "bob", "dan"], ["bob"], [5, "ann"]]

    run = functools.partial(regression.trained_on, cohorts, process)

    run(2, checkpoints=tmp_path)
    with ways.counting_compilations() as compilations:
        state, history = run(4)
    assert not compilations
    w, ranks = START, {}
    for cohort, row in zip(cohorts, history, strict=True):
        rows = np.array([gradient(w, client) for client in cohort])
        w = w - np.median(rows, 0) / 4
        order = np.argsort(np.argsort(np.linalg.norm(rows, axis=1)))
        ranks |= {c: i + 10 * NUMBERS[c] for c, i in zip(cohort, order, strict=True)}
        assert row["size"] == len(cohort)
        assert row["numbers"] == [NUMBERS[client] for client in cohort]
        assert_close(row["mean"], rows.mean(0))
    assert_close(state.params, w)
    assert state.clients.stacked(ranks)["rank"].tolist() == [*ranks.values()]
    assert history.bytes_up == [12 * len(cohort) for cohort in cohorts]
    assert history.bytes_down == [(12 + 4) * len(cohort) for cohort in cohorts]
    resumed, again = run(4, checkpoints=tmp_path)
    assert again == history and resumed.params.tobytes() == state.params.tobytes()


def test_any_process_can_give_each_clients_metrics():
    process = learning.fed_sgd(
        regression.model(), optax.sgd(0.1), batch_size=4, aggregator=learning.median()
    ).with_client_metrics()
    state, clients = process.initialize(), regression.population()
    process.next(state, clients[["bob"]])
    with ways.counting_compilations() as compilations:
        new, metrics = process.next(state, clients[["dan", "cat", "ann"]])
    assert not compilations and metrics["client_examples"].tolist() == [9, 0, 7]
    dan, ann = (regression.loss(START, DATA[c])[0].mean() for c in ("dan", "ann"))
    assert_close(metrics["client_loss"], [dan, np.nan, ann])
    assert_close(
        new.params, START - (gradient(START, "dan") + gradient(START, "ann")) / 20
    )


def test_new_states_leave_local_weights_alone_and_a_round_may_be_empty():
    def client_step(client):
        return client.train(optax.sgd(0.5))._replace(each=client.state + 1)

    model = learning.Model(
        lambda w, x: (w["a"] + w["b"] - x) ** 2 / 2, {"a": 0.0, "b": 0.0}, [0.0]
    )
    process = learning.algorithm(
        model,
        client_step,
        lambda state, update, each: (update, None, {}, jnp.cumsum(each)),
        batch_size=1,
        client_state=0,
        local=lambda path: "b" in path,
    )
    state, _ = process.next(process.initialize(), {"x": [2.0], "y": [6.0]})
    kept = process.next(state, {})[0].clients.stacked(["x", "y"])
    assert kept["state"].tolist() == [1, 2]
    assert kept["local"]["params"]["b"].tolist() == [1, 3]


def test_a_step_without_extra_gets_all_that_it_names():
    def server_step(state, update, number, each, rate):
        return update, None, {"chosen": jnp.where(number == 1, rate * each, 0)}

    process = made(
        server_step,
        lambda client: learning.Report(each=client.values["number"] + 1),
        values={"number": NUMBERS, "rate": 3},
    )
    cohort = regression.population()[["dan", "bob"]]
    assert process.next(process.initialize(), cohort)[1]["chosen"].tolist() == [0, 6]


def returning(states):
    return lambda state, update, extra, each: (update, None, {}, states(each))


PRIVATE = {"aggregator": learning.private_mean(1.0, 1.0, 2)}
STATE = {"client_state": START}


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (None, {}, "`Report.each` is for a `server_step"),
        (lambda state, update, extra: (update, None), {}, "`Report.each` is for"),
        (returning(lambda x: None), PRIVATE, "would leak: `Report.each`"),
        (returning(lambda x: x), {}, "only if there is a `client_state`"),
        (returning(lambda x: x[1:]), STATE, "for each of the cohort's 2 clients"),
        (returning(lambda x: jnp.zeros((2, 3))), STATE, "cohort's 3 clients"),
        (lambda state, update, each: (update, None, each), STATE, "{}, states"),
        (None, {"values": {"g": {1: {2: 0.5}}}}, "the neighbour 2, which is not"),
        (None, {"values": {"g": {1: {}, 2: [1]}}}, "a dict from neighbours"),
    ],
)
def test_a_mistake_names_its_cause(step, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        process = made(step, **options)
        process.next(process.initialize(), regression.population()[["ann", 5, "bob"]])


def test_a_private_round_gives_no_clients_metrics():
    sgd = optax.sgd(0.1)
    process = learning.fed_sgd(regression.model(), sgd, batch_size=4, **PRIVATE)
    with pytest.raises(ValueError, match="would leak"):
        process.with_client_metrics()


def test_a_schedule_can_change_the_graph():
    graphs = [{5: {"ann": 2}, "ann": {}}, {5: {"ann": 1, 5: 1, 6: 1}, "ann": {}, 6: {}}]
    process = made(
        lambda state, update, extra, graph: (update, None, {"graph": jnp.stack(graph)}),
        lambda client: learning.Report(),
        values={"graph": {0: {0: 1, 1: 1}, 1: {}}},
        schedule=lambda seed, round: (["ann", 5], {"graph": graphs[round]}, {}),
    )
    cohort = regression.population()[["ann", 5]]
    state, metrics = process.next(process.initialize(), cohort)
    assert metrics["graph"].tolist() == [[[0, 0], [0, 1]], [[0, 0], [2, 0]]]
    with pytest.raises(ValueError, match="3 neighbours, but in that of `values`"):
        process.next(state, cohort)


def test_a_checkpoint_knows_the_edges_of_a_graph():
    def settings(graph):
        step = lambda client: learning.Report()  # noqa: E731
        return made(None, step, values={"graph": graph}).settings

    first = settings({0: {1: 0.5}, 1: {}, 2: {}})
    assert first == settings({2: {}, 1: {}, 0: {np.int64(1): 0.5}})
    assert first != settings({0: {2: 0.5}, 1: {}, 2: {}})
