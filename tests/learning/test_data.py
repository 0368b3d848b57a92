"""Populations from arrays, the splits, and the client store."""

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tff_xla
from tff_xla import learning

LABELS = np.random.default_rng(0).permutation(np.arange(4000) % 10)


def contents(population):
    element = tff_xla.type_of({"x": np.zeros(2, np.float32), "y": 0})
    spec = fl.FederatedType(fl.SequenceType(element), fl.CLIENTS)
    clients = fl.federated_computation(lambda data: data, spec)(population)
    return {
        client: [(*e["x"].tolist(), int(e["y"])) for e in examples]
        for client, examples in zip(population.ids, clients, strict=True)
    }


def test_a_column_of_ids_as_pandas_lists_or_rows():
    frame = pd.DataFrame(
        {"u": [1, 2, 3], "v": [4, 5, 6], "y": [7, 8, 9], "id": ["b", "a", "b"]},
        index=[2, 0, 1],
    )
    data = {"y": frame.y, "x": frame[["u", "v"]]}
    lists = {"x": [[1, 4], [2, 5], [3, 6]], "y": [7, 8, 9]}
    for population in (
        learning.population(data, frame.id),
        learning.population(lists, np.array(["b", "a", "b"])),
        learning.population(data, {"a": frame.id == "a", "b": [0, 2]}),
    ):
        assert population.ids == ("a", "b")
        assert contents(population) == {"a": [(2, 5, 8)], "b": [(1, 4, 7), (3, 6, 9)]}
    assert contents(learning.population(data, {0: []})) == {0: []}


def test_columns_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"\[3, 2, 3\]"):
        learning.population((np.zeros(3), [0, 1]), [0, 0, 1])
    with pytest.raises(TypeError, match="got nan"):
        learning.population(np.zeros(2), [0, np.nan])
    with pytest.raises(ValueError, match="argmax"):
        learning.split_dirichlet(np.eye(3), 2, 1.0)


@pytest.mark.parametrize(
    "split",
    [
        lambda seed: learning.split_iid(4000, 30, seed=seed),
        lambda seed: learning.split_dirichlet(LABELS, 30, 1e-3, seed=seed),
        lambda seed: learning.split_shards(LABELS.astype(str), 30, seed=seed),
    ],
)
def test_a_split_gives_each_example_to_one_client_as_its_seed_says(split):
    assert list(split(0)) == list(range(30))
    first, again, other = (np.concatenate([*split(s).values()]) for s in (0, 0, 1))
    assert sorted(first) == list(range(4000))
    assert (first == again).all() and (first != other).any()


def counts(split):
    return np.array(
        [np.bincount(LABELS[rows], minlength=10) for rows in split.values()]
    )


def test_shards_give_each_client_at_most_two_classes():
    held = counts(learning.split_shards(LABELS, 100))
    assert set(held.sum(1)) == {40} and set((held > 0).sum(1)) == {1, 2}


@pytest.mark.parametrize("alpha", [0.5, 20])
def test_the_counts_have_the_dirichlet_multinomials_variance(alpha):
    held = [
        counts(learning.split_dirichlet(LABELS, 50, alpha, seed=s)) for s in range(9)
    ]
    want = 400 * 0.02 * 0.98 * (400 + 50 * alpha) / (1 + 50 * alpha)
    assert np.var(held) == pytest.approx(want, rel=0.15)


def test_a_store_goes_through_a_computation_of_ones_own():
    empty = learning.ClientStore({"visits": 0, "bias": np.zeros(2)})
    visit = tff_xla.computation(lambda own: own | {"visits": own["visits"] + 1})
    spec = fl.FederatedType(tff_xla.type_of(empty.initial), fl.CLIENTS)
    run = fl.federated_computation(lambda own: fl.federated_map(visit, own), spec)
    store = empty
    for ids in ["ann", 5], [np.int64(5), "5"]:
        store = store.updated(ids, run(store[ids]))
    assert store.stacked(jnp.array([5, 6]))["visits"].tolist() == [2, 0]
    assert store.ids == ("ann", 5, "5") and empty.ids == ()


def test_a_store_keeps_its_own_copies_and_its_types():
    given = np.array([1, 2])
    store = learning.ClientStore(np.zeros(2, int)).updated([0], [given])
    given[0] = 9
    assert store[[0]][0].tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        store[[1]][0][0] = 1
    for wrong in [1, 2, 3], [0.5, 1]:
        with pytest.raises(ValueError, match="where the initial state has int32"):
            store.updated([0], [wrong])
    with pytest.raises(ValueError, match="one state for each"):
        store.updated([0, 0], [given, given])
    with pytest.raises(TypeError, match="list of ids"):
        store["ann"]
