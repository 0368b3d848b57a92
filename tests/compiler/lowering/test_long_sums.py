"""The error of a sum does not grow with the number of its terms."""

import federated_language as fl
import jax
import numpy as np
import pytest

import tff_xla
from tests import ways
from tests.programs import at_clients

FLOATS = at_clients(np.float32)


@fl.federated_computation(FLOATS)
def aggregates(x):
    return fl.federated_sum(x), fl.federated_mean(x), fl.federated_mean(x, x), x


@pytest.mark.parametrize(
    ("way", "count"), [("loop", 1_000_003), ("chunks", 200_003), ("stepwise", 600)]
)
def test_many_clients(way, count):
    values = np.full(count, 0.1, np.float32)
    with ways.WAYS[way]():
        total, mean, weighted, _ = aggregates(values)
    want = [values.sum(dtype=float), values[0], values[0]]
    np.testing.assert_allclose([total, mean, weighted], want, rtol=5e-6)


def test_the_bits_do_not_depend_on_a_larger_cohort_before():
    values = np.random.default_rng(0).normal(size=600).astype(np.float32)
    with ways.compiled(1):
        mean = fl.federated_computation(lambda x: fl.federated_mean(x), FLOATS)
        first = mean(values[:100])
        fresh = fl.federated_computation(lambda x: fl.federated_mean(x), FLOATS)
        fresh(values)
        assert fresh(values[:100]) == first


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
def test_a_term_that_is_not_finite_stays(odd):
    with ways.compiled(1):
        total, *_ = aggregates(np.r_[odd, np.ones(999)].astype(np.float32))
    np.testing.assert_equal(float(total), odd)


def test_the_derivative_of_a_long_sum():
    values = np.linspace(1, 2, 700, dtype=np.float32)
    total = fl.federated_computation(lambda x: fl.federated_sum(x), FLOATS)
    with ways.compiled(1):
        got = jax.grad(lambda x: tff_xla.to_jax(total)(x * x))(values)
    np.testing.assert_allclose(got, 2 * values, rtol=1e-6)


@pytest.mark.parametrize(("dtype", "count"), [("f4", 100_000), ("f2", 20_000)])
def test_a_long_sequence(dtype, count, compiled):
    values = np.full(count, 0.1, dtype)
    total = fl.federated_computation(
        lambda xs: fl.sequence_sum(xs), fl.SequenceType(values.dtype.type)
    )
    assert total(values) == values.sum(dtype=float).astype(dtype)
