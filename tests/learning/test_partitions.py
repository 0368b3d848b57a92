"""Least sizes, skew in quantity, and test data with the mix of the training data."""

import numpy as np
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
