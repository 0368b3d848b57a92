"""What users pickled with an earlier release opens, and works."""

import pathlib
import pickle
import subprocess
import sys

import federated_language as fl
import jax
import numpy as np
import optax
import pytest

import tff_xla
from tests.learning import regression
from tff_xla import learning

FOLDER = pathlib.Path(__file__).parent / "data" / "pickles_1"
VECTOR = fl.TensorType(np.int32, [None])
CLIENT = (np.int32, VECTOR, fl.SequenceType(np.int32), fl.SequenceType(VECTOR))
DATA = [(1, [1, 2], [3], [[1], [2, 3]]), (2, [5], [4, 6], [])]
pytestmark = pytest.mark.usefixtures("compiled")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def plain(values):
    return jax.tree.map(lambda x: x.tolist(), list(values))


@fl.federated_computation(fl.FederatedType(fl.to_type(CLIENT), fl.CLIENTS))
def total(clients):
    def add(number, vector, numbers, vectors):
        number = numbers.reduce(number + vector.sum(), lambda a, b: a + b)
        return vectors.reduce(number, lambda a, b: a + b.sum())

    return fl.federated_sum(fl.federated_map(tff_xla.computation(add), clients))


@pytest.mark.parametrize(
    "name, want, want_total",
    [
        ("client_values", [(2, [2, 4], [4], [[2], [3, 4]]), (3, [10], [5, 7], [])], 46),
        ("passed_through", DATA, 30),
        ("cohort_passed_through", DATA[::-1], 30),
    ],
)
def test_values_at_the_clients(name, want, want_total):
    assert plain(load(name)) == want
    assert total(load(name)) == want_total
    assert plain(pickle.loads(pickle.dumps(load(name)))) == want


def test_values_of_a_population_of_arrays():
    assert plain(load("compact_passed_through")) == [[[1, 2], [3]], [[4]]]


def test_packed_data():
    assert jax.jit(tff_xla.to_jax(total))(load("packed")[np.array([1])]) == 17


def test_an_explanation():
    assert load("explanation").passes == 1
    assert "2 clients" in repr(load("explanation"))


@pytest.mark.slow
def test_a_training_goes_on():
    process = learning.scaffold(
        load("model"),
        optax.sgd(0.1),
        population_size=5,
        batch_size=4,
        aggregator=learning.adaptive_clip(1.0),
    )
    cohort = regression.population()[regression.COHORTS[0]]
    want, metrics = process.next(process.initialize(), cohort)
    regression.assert_close(load("history")[0]["loss"], metrics["loss"])
    assert load("state").clients.ids == ("ann", "bob", "cat")
    got, want = (process.next(state, cohort)[0] for state in (load("state"), want))
    regression.assert_close(got.params, want.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["client_values", "state"])
def test_nothing_has_to_be_imported_first(name):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    stored = (FOLDER / f"{name}.pickle").read_bytes()
    subprocess.run([sys.executable, "-c", code], input=stored, check=True)
