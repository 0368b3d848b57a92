"""Ways to divide examples among clients, and test data with the training mix."""

import numpy as np
import pandas as pd
import pytest

from tff_xla import data, learning

LABELS = np.arange(600) % 6


def sizes(split):
    assert sorted(np.concatenate(list(split.values()))) == list(range(600))
    return np.array(list(map(len, split.values())))


def test_a_least_size_moves_only_what_it_must():
    plain = learning.split_dirichlet(LABELS, 30, 0.05)
    raised = learning.split_dirichlet(LABELS, 30, 0.05, min_size=8)
    assert sizes(plain).min() == 0 and sizes(raised).min() == 8
    moved = sum(len(np.setdiff1d(raised[i], plain[i])) for i in plain)
    assert moved == np.maximum(8 - sizes(plain), 0).sum()
    with pytest.raises(ValueError, match="600 examples cannot give 30 clients 21"):
        learning.split_dirichlet(LABELS, 30, 0.05, min_size=21)


def test_skew_in_quantity():
    skewed, even = (
        sizes(learning.split_iid(600, 20, alpha=a, min_size=3)) for a in (0.2, 99)
    )
    assert skewed.min() == 3 and skewed.std() > 4 * even.std()


def test_test_data_have_the_mix_of_the_training_data():
    split, held = learning.split_dirichlet(LABELS, 7, 0.3), np.arange(350) % 7
    test = learning.split_like(split, LABELS, held)
    assert sorted(np.concatenate(list(test.values()))) == list(np.flatnonzero(held < 6))
    for client, rows in split.items():
        want = np.bincount(LABELS[rows], minlength=6) / 2
        assert abs(np.bincount(held[test[client]], minlength=6) - want).max() < 1


NORMAL = np.random.default_rng(0).normal(size=600)


@pytest.mark.parametrize(
    ("labels", "match"),
    [
        (NORMAL, "600 different values.*continuous"),
        (NORMAL.round(1), "continuous"),
        ((NORMAL * 50).astype(int), "continuous"),
        (NORMAL.round(2).astype(str), "continuous"),
        (np.arange(20_000) % 3_800 * 100, "continuous"),
        (np.where(np.arange(600) == 7, np.nan, LABELS), "missing value in row 7"),
        (["cat"] * 599 + ["Cat"], "'Cat' in row 599"),
    ],
)
def test_labels_that_are_no_classes_are_refused(labels, match):
    with pytest.raises(ValueError, match=match):
        learning.split_dirichlet(labels, 10, 0.1)
    with pytest.raises(ValueError, match=match):
        learning.split_like(learning.split_iid(600, 10), labels, labels)


@pytest.mark.parametrize(
    "labels",
    [
        LABELS / 2,
        np.arange(600) % 200,
        LABELS * 100,
        np.arange(600) % 400,
        np.array([f"person {i % 400}" for i in range(600)]),
        np.array([*"Is it a dagger which I see before me?"]),
    ],
)
def test_a_small_alpha_gives_each_class_to_one_client(labels):
    split = learning.split_dirichlet(labels, 10, 1e-9)
    assert sum(len(set(labels[rows])) for rows in split.values()) == len(set(labels))


def test_shards_of_a_continuous_target_are_its_quantiles():
    split = learning.split_shards(NORMAL, 6, 1)
    ranges = sorted((NORMAL[x].min(), NORMAL[x].max()) for x in split.values())
    assert np.ravel(ranges).tolist() == sorted(np.ravel(ranges))


def test_split_like_looks_up_index_labels():
    table = pd.DataFrame({"user": [*"aabb"], "y": [0, 0, 1, 1]}, index=[3, 2, 1, 0])
    groups = table.groupby("user").groups
    test = learning.split_like(groups, table.y, [0, 1, 1])
    assert {i: x.tolist() for i, x in test.items()} == {"a": [0], "b": [1, 2]}
    with pytest.raises(ValueError, match="the data have no index"):
        learning.split_like(groups, table.y.to_numpy(), [0, 1, 1])


def test_test_labels_that_are_written_another_way_are_refused():
    split = {0: [0], 1: [1]}
    with pytest.raises(ValueError, match=r"has 0 in row 0.*such as 'cat'"):
        learning.split_like(split, ["cat", "dog"], [0, 1])
    with pytest.raises(ValueError, match=r"has 'Dog' in row 2.*from 'dog'"):
        learning.split_like(split, ["cat", "dog"], ["cat", "cat", "Dog"])


def test_a_balanced_client_gets_no_class_once_it_has_its_share():
    def before_the_last_class(**options):
        splits = (
            learning.split_dirichlet(LABELS, 5, 0.1, seed=i, **options)
            for i in range(9)
        )
        held = [LABELS[rows] for x in splits for rows in x.values() if sizes(x).any()]
        return max(np.sum(x < x.max(initial=0)) for x in held)

    assert before_the_last_class(balanced=True) < 600 / 5 < before_the_last_class()


@pytest.mark.parametrize(("clients", "each"), [(6, 1), (2, 3), (4, 2), (25, 3), (3, 6)])
def test_each_client_has_just_so_many_classes(clients, each):
    names, seen = np.array([*"abcdef"])[LABELS], set()
    for seed in range(5):
        split = learning.split_classes(names, clients, each, seed=seed)
        counts = np.array([np.bincount(LABELS[x], minlength=6) for x in split.values()])
        assert len(sizes(split)) == clients and {*(counts > 0).sum(1)} == {each}
        assert all(np.ptp(column[column > 0]) <= 1 for column in counts.T)
        seen.add(split[0].tobytes())
    assert len(seen) > 1


def test_classes_that_cannot_be_dealt_out_are_refused():
    for clients, each, match in (
        (2, 2, "from 3 to 6"),
        (9, 7, "from 1 to 6"),
        (601, 1, "too few"),
    ):
        with pytest.raises(ValueError, match=match):
            learning.split_classes(LABELS, clients, each)


def test_clients_have_ranges_of_a_target_or_of_time():
    want = np.argsort(NORMAL).reshape(4, -1).tolist()
    times = pd.Series(pd.to_datetime(NORMAL * 1e6 + 1.7e9, unit="s"))
    levels = np.sort(NORMAL).astype(str)
    for values in (
        NORMAL.tolist(),
        times,
        times.dt.tz_localize("UTC").dt.tz_convert("America/Chicago"),
        times.tolist(),
        times - times[0],
        pd.Categorical(NORMAL.astype(str), levels, ordered=True),
    ):
        assert [x.tolist() for x in learning.split_sorted(values, 4).values()] == want
    for similarity in 0.2, 1:
        split = learning.split_sorted(NORMAL, 4, similarity=similarity)
        moved = sum(len(np.setdiff1d(split[i], want[i])) for i in split)
        assert moved == pytest.approx(600 * similarity * 3 / 4, rel=0.15)
        assert {*sizes(split)} == {150} and (np.diff(NORMAL[split[1]]) > 0).all()
    ties = learning.split_sorted(np.zeros(600), 2)[0]
    assert np.mean(ties < 300) == pytest.approx(0.5, abs=0.1)
    for values, options, match in [
        (["9/1/2020", "10/1/2020"], {}, "pd.to_datetime"),
        (times.where(times.index != 7), {}, "missing value in row 7"),
        (NORMAL, {"similarity": 10}, "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=match):
            learning.split_sorted(values, 2, **options)


def test_a_split_by_time_holds_out_each_clients_last_examples():
    clients = learning.population(np.arange(13), ["a"] * 8 + ["b"] * 4 + ["c"])
    train, test = data.train_test_split(clients, 0.25, by="time")
    assert [test.client(i).tolist() for i in "abc"] == [[6, 7], [11], []]
    assert [train.client(i).tolist() for i in "bc"] == [[8, 9, 10], [12]]
