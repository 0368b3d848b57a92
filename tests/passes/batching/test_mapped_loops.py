"""Callbacks in a `while_loop` under `vmap`, whose members stop at different steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tff_xla
from tests.programs import on_each


def printing(x):
    jax.debug.print("{}", x)
    return 2 * x


def calling(x):
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(
        lambda x: 2 * np.asarray(x), shape, x, vmap_method="sequential"
    )


@pytest.mark.parametrize("double", [printing, calling])
def test_each_member_stops_on_its_own(every_way, double):
    def power_above(limit):
        return lax.while_loop(lambda x: x <= limit, double, jnp.int32(1))

    spec = tff_xla.type_of(np.zeros(3, np.int32))
    got = on_each(jax.vmap(power_above), spec)([[0, 1, 9], [4, 2, 3]])
    np.testing.assert_array_equal(list(got), [[1, 2, 16], [8, 4, 4]])
