"""The checksum of a population depends on its ids and examples, and on nothing else."""

import dataclasses
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import tff_xla
from tff_xla import data, learning
from tff_xla.learning._data.checksums import checksum

X, Y = np.arange(12).reshape(6, 2) / 7, np.arange(6) % 3
ROWS = {"ann": [0, 1], "bob": [], "eve": [2, 3, 4, 5]}


def of(member, rows=ROWS):
    return checksum(tff_xla.Population({k: member(own) for k, own in rows.items()}))


def test_it_is_the_same_however_the_examples_are_held():
    table = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": Y})
    lazy = tff_xla.Population.from_function(lambda k: (X[ROWS[k]], Y[ROWS[k]]), ROWS)
    # Checkpoints hold it, so no release may change it.
    assert {
        of(lambda rows: (X[rows], Y[rows])),
        of(lambda rows: (X[rows].astype("f").tolist(), Y[rows].astype("i"))),
        of(lambda rows: [(X[i], Y[i]) for i in rows]),
        of(lambda rows: [(X[i].tolist(), int(Y[i])) for i in rows]),
        checksum(learning.population((np.asfortranarray(X), Y), ROWS)),
        checksum(data.from_table(table, client=ROWS, label="y")),
        checksum(lazy),
    } == {"a4d4474895755e34202b5c832b0e6552"}


@dataclasses.dataclass
class Example:
    x: object


def test_each_change_of_the_data_changes_it():
    sums = [
        of(lambda rows: X[rows]),
        of(lambda rows: X[rows] + 1e-6),
        of(lambda rows: X[rows][::-1]),
        of(lambda rows: X[rows][..., None]),
        of(lambda rows: X[rows], {"ann": [0], "bob": [1], "eve": [2, 3, 4, 5]}),
        of(lambda rows: X[rows], {"ann": [], "bob": [0, 1], "eve": [2, 3, 4, 5]}),
        of(lambda rows: X[rows], {k.upper(): rows for k, rows in ROWS.items()}),
        of(lambda rows: X[rows], ROWS | {"joe": []}),
        of(lambda rows: {"x": X[rows]}),
        of(lambda rows: {"y": X[rows]}),
        of(lambda rows: [X[rows[:1]], X[rows[1:]]]),
        of(lambda rows: [X[rows[:2]], X[rows[2:]]]),
        of(lambda rows: pd.DataFrame(X[rows], columns=["a", "b"])),
        of(lambda rows: pd.DataFrame(X[rows], columns=["a", "b"])[["b", "a"]]),
        of(lambda rows: ["ab", "c"]),
        of(lambda rows: ["a", "bc"]),
        of(lambda rows: [[1, 2], [3]]),
        of(lambda rows: [[1], [2, 3]]),
        of(lambda rows: [Example(1), {"x": 2}]),
        of(lambda rows: [Example(2), {"x": 2}]),
        of(lambda rows: [1, "a"]),
        of(len),
    ]
    assert len(set(sums)) == len(sums)
    assert of(lambda rows: [object()]) == of(lambda rows: [object()])


@pytest.mark.parametrize("count", [0, 3, 10_000])
def test_it_loads_only_a_few_clients_of_a_function(count):
    loaded = []
    lazy = tff_xla.Population.from_function(lambda i: [loaded.append(i)], range(count))
    assert checksum(lazy) and len(set(loaded)) == min(count, 8)


def test_it_does_not_copy_the_data():
    x = np.ones((80_000, 100))
    for clients in learning.population(x, {0: slice(None)}), tff_xla.Population([x]):
        tracemalloc.start()
        checksum(clients)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 4
