"""A first call runs the user's Python no more than it must, or says why it is slow."""

import inspect
import warnings

import federated_language as fl
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tff_xla
from tests.programs import at_clients
from tff_xla._src.passes.padding import repeats

pytestmark = pytest.mark.usefixtures("compiled")

EXAMPLES = fl.SequenceType(np.float32)
BATCHES = fl.SequenceType(fl.TensorType(np.float32, [None]))
CLIENTS = [np.arange(n, dtype=np.float32) - 2 for n in (9, 3, 6)]


def on_clients(local, spec):
    return fl.federated_computation(
        lambda x: fl.federated_map(local, x), at_clients(spec)
    )


def summed(fn):
    """Returns a program that adds up `fn` of each batch of 6."""

    @tff_xla.computation(EXAMPLES)
    def total(data):
        return data.batch(6).reduce(0.0, lambda state, x: state + fn(x))

    return on_clients(total, EXAMPLES)


def by_numpy(fn):
    return [sum(fn(x[i : i + 6]) for i in range(0, len(x), 6)) for x in CLIENTS]


def test_a_loop_over_the_data_is_not_traced_again(capsys):
    def mean(x):
        print("traced")
        return jax.nn.relu(x).mean()

    run = summed(mean)
    assert "traced" in capsys.readouterr().out
    got = list(run(list(map(list, CLIENTS))))
    np.testing.assert_allclose(got, by_numpy(lambda x: x.clip(0).mean()), 1e-6)
    assert not capsys.readouterr().out


def test_a_size_beyond_the_first_trace_runs_the_python_code():
    @tff_xla.computation(BATCHES)
    def count(batches):
        return batches.reduce(0.0, lambda state, x: state + x.sum() + 1)

    clients = [[CLIENTS[1], CLIENTS[1][:0]], [CLIENTS[2]]]
    assert list(on_clients(count, BATCHES)(clients)) == [-3 + 2, 3 + 1]


def test_a_computation_inside_another_keeps_its_forward_derivative():
    @tff_xla.computation(np.float32, EXAMPLES)
    def inner(w, data):
        return data.batch(6).reduce(0.0, lambda s, x: s + jax.nn.relu(w * x).sum())

    @tff_xla.computation(EXAMPLES)
    def slope(data):
        return jax.jvp(lambda w: inner(w, data), [1.0], [1.0])[1]

    got = list(on_clients(slope, EXAMPLES)(list(map(list, CLIENTS))))
    assert got == [x.clip(0).sum() for x in CLIENTS]


def by_length(x):
    return x.sum() / len(x)


def permuted(x):
    return x[jax.random.permutation(jax.random.key(0), x.shape[0])].mean()


def as_advised(x):
    return x[jnp.argsort(jax.random.bits(jax.random.key(0), (x.shape[0],)))].mean()


@pytest.mark.parametrize(
    ("fn", "heavy", "count"),
    [
        (by_length, True, 1),
        (permuted, True, 1),
        (as_advised, True, 0),
        (by_length, False, 0),
    ],
)
def test_one_warning_names_the_line_that_needs_each_size(fn, heavy, count, monkeypatch):
    if heavy:
        monkeypatch.setattr(repeats, "_FEWEST_EQUATIONS", 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = list(summed(fn)(list(map(list, CLIENTS))))
    np.testing.assert_allclose(got, by_numpy(np.mean), 1e-6)
    line = f'File "{__file__}", line {inspect.getsourcelines(fn)[1] + 1}\n'
    assert len(caught) == count
    assert all(line in str(w.message) and "6 times" in str(w.message) for w in caught)
