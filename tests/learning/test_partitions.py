"""Least sizes, skew in quantity, and test data with the mix of the training data."""

import numpy as np
import pandas as pd
import pytest

from tff_xla import learning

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
