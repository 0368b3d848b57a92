"""Pickles name nothing private, and those of each format open and work."""

import builtins
import copy
import importlib
import io
import pathlib
import pickle
import pickletools
import subprocess
import sys

import federated_language as fl
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import tff_xla
from tests import pickled
from tests.learning import regression
from tests.pickled import CLIENT, DATA, NUMBERS, at_clients
from tff_xla import learning

STORED = pathlib.Path(__file__).parent / "data"
FORMATS = 1, 2, 3, "now"
GROWN = [(2, [2, 4], [4], [[2], [3, 4]]), (3, [10], [5, 7], [])]
RESULTS = {
    "client_values": GROWN,
    "sliced": GROWN[1:],
    "passed_through": DATA,
    "cohort_passed_through": DATA[::-1],
    "compact_passed_through": [[[1, 2], [3]], [[4]]],
    "compact_numbers": [[3], [1, 2]],
    "columns": [[1, 2], [1, 2]],
    "loaded": [[0], [0, 1]],
    "shared": [{"all": 7, "own": 1}, {"all": 7, "own": 2}],
    "broadcast": [(([1, 2], b"a", 3), ([-1, -2], b"a", 6), own) for own in (4, 5)],
    "empty_sequences": [[], []],
    "strings": [(b"a", [b"b", b"c"])],
    "stepwise": [[1, 2, 3], []],
    "no_clients": [],
}
# What a release could not make, or could not pickle.
ABSENT = {1: {"loaded", "masked_model", "fingerprint"}, 2: {"loaded", "fingerprint"}}
pytestmark = pytest.mark.usefixtures("compiled")


def pickle_of(name, format):
    if format == "now":
        return pickle.dumps(pickled.ALL[name]())
    return (STORED / f"pickles_{format}" / f"{name}.pickle").read_bytes()


def load(name, format):
    """Also checks that what has been opened is pickled as anything new is."""
    value = pickle.loads(pickle_of(name, format))
    round_trip(value)
    return value


def cases(*names):
    pairs = [(x, f) for x in names for f in FORMATS if x not in ABSENT.get(f, ())]
    return pytest.mark.parametrize("name, format", pairs)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith("tff_xla"):
            assert name in importlib.import_module(module).__all__
        return super().find_class(module, name)


def round_trip(value):
    stored = pickle.dumps(value)
    texts = {x for _, x, _ in pickletools.genops(stored) if isinstance(x, str)}
    modules = {text for text in texts if text.startswith("tff_xla")}
    assert modules <= {"tff_xla", "tff_xla.data", "tff_xla.learning"}
    return PublicOnly(io.BytesIO(stored)).load()


def plain(values):
    def leaf(x):
        return x if isinstance(x, bytes) else x.tolist()

    return jax.tree.map(leaf, [dict(x) if isinstance(x, dict) else x for x in values])


@fl.federated_computation(at_clients(CLIENT))
def total(clients):
    def add(number, vector, numbers, vectors):
        number = numbers.reduce(number + vector.sum(), lambda a, b: a + b)
        return vectors.reduce(number, lambda a, b: a + b.sum())

    return fl.federated_sum(fl.federated_map(tff_xla.computation(add), clients))


sums = fl.federated_computation(fl.sequence_sum, at_clients(NUMBERS))


@cases(*pickled.RESULTS)
def test_a_result_at_the_clients(name, format):
    values = load(name, format)
    assert plain(values) == plain(round_trip(values)) == RESULTS[name]
    assert plain(values[::-1]) == RESULTS[name][::-1]


@cases("client_values", "sliced", "passed_through", "cohort_passed_through")
def test_a_result_is_the_argument_of_another_call(name, format):
    assert total(load(name, format)) == sum(jax.tree.leaves(RESULTS[name]))


def test_a_result_keeps_its_dtypes_and_its_keys():
    def step(x):
        return jax.random.key(x), x.astype(jax.numpy.bfloat16)

    [(key, _)] = round_trip(pickled.mapping(step, np.int32)([3]))
    assert key == jax.random.key(3)
    [x] = round_trip(pickled.mapping(lambda x: step(x)[1], np.int32)([3]))
    assert (x, x.dtype, x.shape) == (3, jax.numpy.bfloat16, ())


def test_a_cohort_that_is_passed_through_leaves_its_population_behind():
    population = tff_xla.Population([[np.zeros(1000, np.int32)]] * 100)
    assert len(pickle.dumps(pickled.passed(CLIENT[3], population[[7]]))) < 6000


@cases(*pickled.PACKED)
def test_packed_data(name, format):
    packed = load(name, format)
    computation, want = {
        "packed": (total, 30),
        "packed_cohort": (total, 17),
        "packed_stacks": (sums, [3, 7]),
        "packed_empty": (sums, [0, 0]),
    }[name]
    run = jax.jit(tff_xla.to_jax(computation))
    assert run(packed).tolist() == run(round_trip(packed)).tolist() == want
    if name == "packed":
        assert run(packed[np.array([1])]) == 17


@cases(*pickled.ERRORS)
def test_an_exception(name, format):
    classes, words = {
        "mismatch": ((TypeError, ValueError), "client 1: expected int32[?]"),
        "failed_check": ((ValueError,), "On client 1"),
        "unknown_client": ((KeyError,), "has no client 'x'."),
        "fallback": ((tff_xla.FallbackWarning,), "is not compiled"),
    }[name]
    error = load(name, format)
    error.add_note("A note.")
    for same in error, round_trip(error), round_trip(round_trip(error)):
        assert all(isinstance(same, cls) for cls in classes) and words in str(same)
        assert same.__notes__[-1] == "A note."


def test_each_exception_of_the_compiler_is_pickled_as_its_builtin_classes():
    classes = [Exception]
    for cls in classes:
        classes += cls.__subclasses__()
        # The worker's stay in its process: the bridge gets only their text.
        in_worker = cls.__module__.startswith("tff_xla._src.worker")
        if cls.__module__.startswith("tff_xla._src") and not in_worker:
            error = cls.__new__(cls, "a", "b")
            error.path = []
            ours = [x for x in cls.__mro__ if x in vars(builtins).values()]
            assert all(isinstance(round_trip(error), x) for x in ours)


@cases("explanation")
def test_an_explanation(name, format):
    explanation = load(name, format)
    assert (explanation.passes, explanation.not_compiled) == (1, [])
    assert explanation.memory > 0 and "<svg" in explanation._repr_svg_()
    assert "2 clients" in repr(explanation) == repr(round_trip(explanation))


@cases("fingerprint")
def test_a_fingerprint(name, format):
    assert load(name, format)._fields[:2] == ("digest", "operations")


@cases("public_names")
def test_each_public_name_of_learning(name, format):
    for name, value in load("public_names", format).items():
        assert value is getattr(learning, name)


@cases("masked_model")
def test_a_model_with_masked_data(name, format):
    model = load(name, format)
    assert model.params == 2 and isinstance(model._batch, tff_xla.data.Masked)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_training_goes_on(format):
    process, state = pickled.scaffold(load("model", format)), load("state", format)
    cohort = regression.population()[regression.COHORTS[0]]
    want, metrics = process.next(process.initialize(), cohort)
    regression.assert_close(load("history", format)[0]["loss"], metrics["loss"])
    assert state.clients.ids == ("ann", "bob", "cat")
    got, want = (process.next(x, cohort)[0] for x in (state, want))
    regression.assert_close(got.params, want.params)


def own_noise(state, updates, weights, keys):
    return state, fl.federated_sum(updates), {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "aggregator",
    [
        learning.clip(9.0, learning.private_mean(1.0, 1.0, 2)),
        learning.private_ftrl(1.0, 1.0, 2, population_size=4),
        learning.Aggregator(own_noise, noise_multiplier=1.0),
    ],
)
def test_what_a_private_training_gives(aggregator):
    model = learning.Model(lambda w, x: w * x, 0.0, [0.0])
    process = learning.fed_sgd(
        model, optax.sgd(1.0), batch_size=1, aggregator=aggregator
    )
    clients, options = [[1.0], [2.0], [3.0], [4.0]], {"cohort_size": 2, "delta": 1e-5}
    state, history = learning.train(process, clients, rounds=1, **options)
    same, rows = round_trip((state, history))
    assert (rows, rows.cohorts) == (history, history.cohorts)
    assert same.epsilon(1e-5) == history[0]["epsilon"]
    for part in state.aggregator, state.ledger:
        assert jax.tree.structure(round_trip(part)) == jax.tree.structure(part)
    got, want = (
        learning.train(process, clients, rounds=2, state=x, **options)[0].params
        for x in (same, state)
    )
    assert got == want


@pytest.mark.slow
def test_what_a_sweep_and_an_evaluation_give():
    table = {"id": ["a", "a", "b"], "x": [1.0, 2.0, 3.0], "y": ["no", "yes", "no"]}
    clients = tff_xla.data.from_table(pd.DataFrame(table), client="id", label="y")
    model = learning.Model(pickled.first_feature, 1.0, clients)
    assert round_trip(model)._schema == model._schema != ({}, {})
    process = learning.fed_sgd(
        model, lambda rate: optax.sgd(rate), batch_size=2, values={"rate": 0.1}
    )
    frame = learning.sweep(process, clients, {"rate": [0.5]}, rounds=1)
    assert round_trip(frame).equals(frame)
    evaluation = learning.Evaluation(model)
    assert round_trip(evaluation(1.0, clients))["loss"] == 2
    rows = evaluation.per_example(1.0, clients)
    assert round_trip(rows).equals(rows)


@pytest.mark.parametrize("name", ["packed", "state", "model", "history"])
def test_a_later_format_is_refused(name, monkeypatch):
    value = load(name, 3)
    with monkeypatch.context() as later:
        later.setattr("tff_xla._src.pickles.FORMAT", 4)
        later.setattr("tff_xla.learning._checks.PICKLE_FORMAT", 4)
        stored = pickle.dumps(value)
    with pytest.raises(ValueError, match=r"format 4.*Upgrade tff_xla"):
        pickle.loads(stored)


def test_copies_are_whole():
    for again in copy.copy, copy.deepcopy:
        assert plain(again(load("client_values", 3))) == GROWN
        assert again(load("state", 3)).clients.ids == ("ann", "bob", "cat")


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize("name", ["client_values", "state"])
def test_nothing_has_to_be_imported_first(name, format):
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)"
    stored = pickle_of(name, format)
    subprocess.run([sys.executable, "-c", code], input=stored, check=True)
