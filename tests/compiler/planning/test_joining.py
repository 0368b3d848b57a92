"""Aggregations of many small tensors, which are joined into a few vectors."""

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests import programs
from tests.programs import at_clients
from tff_xla._src.compiler.planning.intrinsics import joining
from tff_xla._src.runtime.execution import invocation

WEIGHTS = [1.0, 2.0, 5.0]
INTRINSICS = {
    "sum": (lambda x, w: fl.federated_sum(x), lambda xs: np.sum(xs, 0)),
    "mean": (lambda x, w: fl.federated_mean(x), lambda xs: np.mean(xs, 0)),
    "weighted": (fl.federated_mean, lambda xs: np.average(xs, 0, WEIGHTS)),
}


@pytest.fixture(autouse=True)
def joined_early(monkeypatch):
    monkeypatch.setattr(invocation, "_join_from", lambda _: 2)
    monkeypatch.setattr(joining, "_JOINED", 6)


def clients(count):
    rng, shapes = np.random.default_rng(0), [(), (2,), (3, 2), (0,), (1,)]

    def client():
        small = [np.float32(rng.normal(size=shapes[i % 5])) for i in range(count)]
        others = {"half": np.float16([1, 2]), "large": np.ones(5000, np.float32)}
        return {"first": small[:3], "others": others, "small": small[3:]}

    return [client() for _ in WEIGHTS]


def aggregation(name, data):
    types = at_clients(tff_xla.type_of(data[0])), at_clients(np.float32)
    intrinsic, reference = INTRINSICS[name]
    run = fl.federated_computation(lambda x, w: intrinsic(x, w), *types)
    return run, jax.tree.map(lambda *xs: reference(xs), *data)


@pytest.mark.parametrize("name", INTRINSICS)
def test_each_tensor_returns_to_its_place(name, every_way):
    data = clients(12)
    run, want = aggregation(name, data)
    got = run(data, WEIGHTS)
    programs.assert_close(got, want)
    assert got["others"]["half"].dtype == np.float16


def test_an_unused_tensor_with_an_infinite_slope_leaves_a_gradient_finite(compiled):
    parts = tff_xla.computation(lambda x: (2 * x, jax.numpy.sqrt(x)), np.float32)
    run = fl.federated_computation(
        lambda x: fl.federated_sum(fl.federated_map(parts, x)), at_clients(np.float32)
    )
    assert run([0, 1])[0] == 2
    gradient = jax.grad(lambda x: tff_xla.to_jax(run)(x)[0])(np.float32([0, 1]))
    assert gradient.tolist() == [2, 2]
