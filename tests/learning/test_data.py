"""Populations from arrays, the splits, and the client store."""

import io
import pickle
import random
import tracemalloc

import federated_language as fl
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import tff_xla
from tff_xla import learning
from tff_xla.learning._data import persistent_maps
from tff_xla.learning._data.checksums import checksum

LABELS = np.random.default_rng(0).permutation(np.arange(4000) % 10)


def contents(population):
    element = tff_xla.type_of({"x": np.zeros(2, np.float32), "y": 0})
    type_spec = fl.FederatedType(fl.SequenceType(element), fl.CLIENTS)
    clients = fl.federated_computation(lambda data: data, type_spec)(population)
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
        learning.population(data, {"a": frame.id == "a", "b": np.array([0, 2])}),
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
    type_spec = fl.FederatedType(tff_xla.type_of(empty.initial), fl.CLIENTS)
    run = fl.federated_computation(lambda own: fl.federated_map(visit, own), type_spec)
    store = empty
    for ids in ["ann", 5], [np.int64(5), "5"]:
        store = store.updated(ids, run(store[ids]))
    assert store.stacked(jnp.array([5, 6]))["visits"].tolist() == [2, 0]
    assert store.ids == ("ann", 5, "5") and empty.ids == ()


def test_a_store_takes_a_result_in_bulk_and_checks_one_of_another_type():
    initial = {"n": 0, "none": np.zeros((0, 2)), "w": jnp.zeros((2, 3), jnp.bfloat16)}
    store, ids = learning.ClientStore(initial), list(range(37, 0, -1))

    def result(fn):
        numbers = fl.FederatedType(np.int32, fl.CLIENTS)
        each = tff_xla.computation(lambda n: store.initial | fn(n))
        run = fl.federated_computation(lambda n: fl.federated_map(each, n), numbers)
        return run(np.int32(ids))

    for dtype in jnp.bfloat16, np.float32:
        states = result(
            lambda n, dtype=dtype: {"n": -n, "w": jnp.full((2, 3), n, dtype)}
        )
        new = store.updated(ids[::2], states[::2])
        got, want = new.stacked(range(38)), [i * (i % 2) for i in range(38)]
        assert (-got["n"]).tolist() == got["w"][:, 1, 2].tolist() == want
        assert got["w"].dtype == jnp.bfloat16 and got["none"].shape == (38, 0, 2)
    with pytest.raises(ValueError, match="where the initial state has int32"):
        store.updated(ids, result(lambda n: {"n": n / 2}))
    with pytest.raises(ValueError, match="one state for each"):
        store.updated(ids[1:], result(lambda n: {"n": n}))


def test_a_client_keeps_only_its_own_row_of_a_round():
    def step(client):
        return learning.Report(state=client.state + 1)

    model = learning.Model(lambda w, x: w * x, 0.0, [0.0])
    process = learning.algorithm(model, step, batch_size=1, client_state=np.zeros(3))
    clients = tff_xla.Population([[0.0]] * 3)
    first, _ = process.next(process.initialize(), clients[[0, 1]])
    later = [process.next(first, clients[[1, i]])[0] for i in (2, 0)]
    counts = [x.clients.stacked(range(3))[:, 0].tolist() for x in (*later, first)]
    assert counts == [[1, 2, 1], [2, 2, 0], [1, 1, 0]]
    assert all(x.base is None for x in later[0].clients[range(3)])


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


def test_every_store_of_a_run_agrees_with_a_dict(monkeypatch):
    monkeypatch.setattr(persistent_maps, "_MOST_AT_ROOT", 300)
    rng, history = np.random.default_rng(0), [(learning.ClientStore(-1), {})]
    every = [*range(0, 600 * 1024, 1024), *map(str, range(600))]
    for step in range(40):
        store, want = history[-rng.integers(1, min(len(history), 3) + 1)]
        new = {every[i]: step for i in rng.choice(len(every), 150, replace=False)}
        history.append((store.updated(new, new.values()), want | new))
    for store, want in history:
        for same in store, pickle.loads(pickle.dumps(store)):
            assert same.ids == tuple(want)
            assert same.stacked(every).tolist() == [want.get(i, -1) for i in every]


def test_an_update_of_a_store_allocates_what_its_cohort_needs():
    store = learning.ClientStore(0).updated(range(20_000), [1] * 20_000)
    tracemalloc.start()
    store.updated([5, 20_001], [2, 2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000  # Less than a byte for each client.


def frame(index):
    columns = {"u": 0, "v": 0, "y": [1, 2, 3, 4], "id": list("abab")}
    return pd.DataFrame(columns).set_axis(index)


def held(data, clients):
    data = {"x": data[["u", "v"]].to_numpy(), "y": data.y}  # An array beside a Series.
    found = contents(learning.population(data, clients))
    return {client: [row[2] for row in rows] for client, rows in found.items()}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "index",
    [
        range(4),
        [3, 2, 1, 0],
        [10, 0, -1, 7],
        list("wxyz"),
        list("abab"),
        [1, 0, 1, 2],
        pd.date_range("2020", periods=4)[::-1],
        pd.MultiIndex.from_product([[1, 0], ["p", "q"]]),
    ],
)
def test_groups_are_labels_and_indices_are_positions(index):
    data = frame(index)
    for clients in data.groupby("id").groups, data.groupby("id").indices, data.id:
        assert held(data, clients) == {"a": [1, 3], "b": [2, 4]}


def test_labels_that_do_not_tell_the_rows_are_refused():
    twice, data = frame([0, 1, 1, 0]), frame([3, 2, 1, 0])
    with pytest.raises(ValueError, match=r"repeats labels.*indices"):
        held(twice, twice.groupby("id").groups)
    with pytest.raises(ValueError, match="label 0, which is not in the data's index"):
        held(data[:3], data.groupby("id").groups)
    with pytest.raises(ValueError, match="different indexes"):
        learning.population((data.y, twice.y), data.groupby("id").groups)
    for index in list("wxyz"), [0, 1, 2, 9], [0, 1, 2, -1]:
        with pytest.raises(ValueError, match="the data have no index"):
            learning.population(np.zeros(4), frame(index).groupby("id").groups)


def test_rows_that_may_be_meant_otherwise_are_refused():
    data = frame([3, 2, 1, 0])
    groups = data.groupby("id").groups
    with pytest.raises(ValueError, match="the data have no index"):
        learning.population(data.y.to_numpy(), groups)
    with pytest.raises(ValueError, match="positions, or index labels of other rows"):
        held(data, {client: list(labels) for client, labels in groups.items()})
    for clients in data.id.sort_index(), {"a": data.id.sort_index() == "a"}:
        with pytest.raises(ValueError, match="is 3 in one and 0 in another"):
            held(data, clients)
    with pytest.raises(ValueError, match="not positions among 4"):
        held(data, {0: np.array([4])})
    with pytest.raises(ValueError, match="ids has 'a ' in row 3"):
        held(data, ["a", "b", "a", "a "])
    assert held(frame(list("wxyz")), {0: ["z", "w"]}) == {0: [4, 1]}


class Dataset:
    def __init__(self, noise):
        self.noise, self.rng, self.reads = noise, np.random.default_rng(0), 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.reads += 1
        return {"x": 1 + self.noise * self.rng.normal(size=2), "y": index}


def rounds_of(clients, count=3):
    class Reading:
        def initialize(self, seed):
            return []

        def next(self, state, cohort):
            return [*state, contents(cohort)], {}

    return learning.train(Reading(), clients, rounds=count, progress=False)[0]


def test_a_random_data_set_is_read_in_each_round_and_another_is_not():
    fixed = [{"x": np.ones(2), "y": 5}]
    first, second, _ = rounds_of({"ann": Dataset(1), "bob": fixed})
    assert first["ann"] != second["ann"] and first["bob"] == second["bob"] != []
    few, many = Dataset(0), Dataset(0)
    assert rounds_of([few, iter(fixed)], 1)[0] == rounds_of([many, iter(fixed)], 5)[4]
    assert few.reads == many.reads


@pytest.mark.parametrize(
    "make",
    [
        iter,
        tff_xla.Population,
        lambda x: tff_xla.Population.from_function(x.__getitem__, [0, 1]),
    ],
)
def test_no_form_of_population_freezes_a_random_data_set(make):
    first, second, _ = rounds_of(make([Dataset(1), iter([{"x": np.ones(2), "y": 5}])]))
    assert first[0] != second[0] and first[1] == second[1] == [(1, 1, 5)]


@pytest.mark.parametrize("draw", [np.random.random, random.random])
def test_a_transform_on_late_examples_is_not_frozen(draw):
    class Late:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return draw() if index == 39 else 0.0

    for clients in (
        learning.population(Late(), [range(40)]),
        tff_xla.Population.from_function(lambda _: Late(), [0]),
    ):
        assert clients.client(0) != clients.client(0)


def test_a_split_by_client_keeps_the_draws_random():
    clients = tff_xla.Population([Dataset(1), Dataset(1)])
    train, _ = tff_xla.data.train_test_split(clients, 0.5, by="client")
    assert contents(train) != contents(train)
    assert checksum(train) == checksum(train)


def test_a_split_by_example_takes_a_shuffled_data_set():
    class Shuffled:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return iter(self.rng.permutation(10))

    train, test = tff_xla.data.train_test_split(tff_xla.Population([Shuffled()]))
    assert sorted(train.client(0) + test.client(0)) == list(range(10))


def test_what_would_keep_one_draw_is_refused():
    with pytest.raises(ValueError, match="would be read once"):
        learning.population((NoisyRows(1), [0, 1]), [0, 1])
    with pytest.raises(ValueError, match="beside one that can be read only once"):
        tff_xla.Population([(NoisyRows(1), iter([0, 1]))])
    with pytest.raises(ValueError, match="a split would keep one draw"):
        tff_xla.data.train_test_split(tff_xla.Population([Dataset(1)]))
    rows = Dataset(1)
    with pytest.raises(ValueError, match="`load` gives other results"):
        rounds_of(tff_xla.Population.from_function(lambda i: [rows[i]], [0]))


class NoisyRows(Dataset):
    def __getitem__(self, index):
        return super().__getitem__(range(2)[index])["x"]


def test_a_data_set_that_closes_its_file_is_read_once():
    class Lines:
        file = io.StringIO("1\n2")

        def __iter__(self):
            with self.file as lines:
                yield from map(float, lines)

    assert tff_xla.Population([Lines()]).client(0) == [1, 2]
