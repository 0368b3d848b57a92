"""A short batch at a smaller bound equals plain JAX on the unpadded input."""

import jax
import jax.numpy as jnp
import pytest

from tests.passes.padding import oracle, programs
from tests.passes.padding.oracle import B, floats
from tff_xla._src.base import jaxprs
from tff_xla._src.passes import padding
from tff_xla._src.passes.padding import buckets
from tff_xla._src.passes.pipeline import Pipeline

# Programs in which only the number of rows varies.
QUICK = ["pad", "softmax"]
SLOW = ["decompositions", "gathers", "scan over columns", "scatters", "sort", "while"]


def bucketed(fn, args):
    """The data are made inside the outer call, as a sequence's elements are."""
    with padding.with_passes(Pipeline([buckets.BUCKETS])):
        return padding.expand(lambda: padding.call(fn, *args))


def branches(fn, args):
    equations = jaxprs.walk(jax.make_jaxpr(lambda args: bucketed(fn, args))(args))
    return [len(e.params["branches"]) for e in equations if e.primitive.name == "cond"]


@pytest.mark.parametrize("name", oracle.marking(QUICK + SLOW, SLOW))
def test_equals_plain_jax(name, monkeypatch):
    monkeypatch.setattr(buckets, "_FEWEST_MULTIPLICATIONS", 0)
    monkeypatch.setattr(buckets, "_WORK_PER_RESULT", 0)
    program, *specs = programs.PROGRAMS[name]

    def fn(w, *args):
        return w @ w, program(*args)

    plain, padded = oracle.sample([floats(2, 2), *specs], {B: 2})
    assert 2 in branches(fn, padded)
    got = oracle.compiled(lambda args: bucketed(fn, args), padded)(padded)
    oracle.assert_same(*jax.device_get((got, oracle.compiled(fn, *plain)(*plain))))


@pytest.mark.slow
def test_only_heavy_steps_get_buckets_and_each_size_is_right():
    rows = padding.Dim("rows", 33)

    def fn(w, x):
        def loss(w):
            hidden = jnp.tanh(x @ w)
            return jnp.mean((hidden - hidden.mean(0)) ** 2)

        return jax.grad(loss)(w)

    light = oracle.sample([floats(8, 8), floats(rows, 2, 8)], {rows: 3})[1]
    assert branches(fn, light) == []
    specs = [floats(64, 64), floats(rows, 32, 64)]
    run = jax.jit(lambda args: bucketed(fn, args))
    for size in (1, 8, 9, 24, 25, 33):
        plain, padded = oracle.sample(specs, {rows: size})
        oracle.assert_same(run(padded), jax.jit(fn)(*plain))
    assert branches(fn, padded) == [4]
