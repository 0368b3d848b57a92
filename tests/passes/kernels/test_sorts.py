"""The kernel that sorts, against the bits of XLA's sort and NumPy's medians."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tff_xla
from tests.passes.kernels import cases
from tff_xla import learning
from tff_xla._src.passes.kernels import library

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or os.environ.get(library.SWITCH) == "off",
    reason="The kernels are for a CPU.",
)
ODD = np.float32([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40])


def test_every_length_and_axis_gives_the_bits_of_xlas_sort():
    rng = np.random.default_rng(0)
    shapes = [(2, n, 70) for n in (*range(1, 20), 31, 32, 33, 100, 257)]
    arrays = [rng.normal(size=x).astype(np.float32) for x in (*shapes, (4000, 70, 1))]
    for x in arrays:
        odd = rng.random(x.shape) < rng.choice([0, 0.5], (len(x), 1, x.shape[2]))
        x[odd] = rng.choice(ODD, odd.sum())

    def ordered(*arrays):
        return [jnp.sort(x, 1) for x in arrays]

    with cases.everywhere():
        program = cases.with_kernels(ordered, *arrays)
    assert cases.called(program) == ["sort"] * len(arrays)
    results = program.lower().compile()(*arrays)
    for got, want in zip(results, jax.jit(ordered)(*arrays), strict=True):
        np.testing.assert_array_equal(got.view(np.int32), want.view(np.int32))


def test_a_sort_with_a_payload_is_left_to_xla():
    assert not cases.called(cases.with_kernels(jnp.argsort, np.ones((64, 64), "f4")))


@pytest.mark.usefixtures("compiled")
def test_the_median_at_the_server_uses_it():
    rows = np.random.default_rng(0).normal(size=(9, 1, 200)).astype(np.float32)
    rows[3, 0, :50] = np.nan
    model = learning.Model(lambda w, x: x @ w, np.zeros(200), rows[0])
    process = learning.fed_sgd(
        model, optax.sgd(1.0), batch_size=1, aggregator=learning.median()
    )
    cohort = [*rows, rows[0, :0]]
    arguments = process.arguments(process.initialize(), cohort)
    assert "sort_kernel" in str(tff_xla.explain(process.round, *arguments))
    state, _ = process.next(process.initialize(), cohort)
    want = np.median(np.nan_to_num(rows[:, 0], nan=np.inf), 0)
    np.testing.assert_array_equal(-state.params, want)
