"""The kernel draws only where its bits are those of `jax.random`."""

import jax
import numpy as np
import pytest

from tests.passes.kernels import cases
from tff_xla._src.passes import kernels

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or not kernels.status().instruction_set,
    reason="The kernels are off.",
)


@pytest.mark.parametrize(
    ("impl", "partitionable", "used"),
    [
        ("threefry2x32", True, True),
        ("threefry2x32", False, False),
        ("rbg", True, False),
    ],
)
def test_noise(impl, partitionable, used):
    def noised(x, seed):
        with jax.threefry_partitionable(partitionable):
            return x @ x, jax.random.normal(jax.random.key(seed, impl=impl), x.shape)

    program = cases.compare(noised, np.ones((40, 40), np.float32), np.uint32(7))
    assert ("random_bits" in cases.called(program)) == used
