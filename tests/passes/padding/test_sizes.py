"""A varying size acts as the Python int that it stands for."""

import contextlib
import copy
import functools
import math
import numbers

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.padding import oracle
from tests.passes.padding.oracle import floats, ints
from tff_xla._src.base import errors, jaxprs
from tff_xla._src.passes import padding

SHORT = padding.Dim("short", 6)
OTHER = padding.Dim("other", 3)
LONG = padding.Dim("long", 2048)  # Too long to trace each size.


def check(fn, specs, sizes):
    """Compares with eager JAX, bit for bit, and looks for 64-bit values."""
    dims = [d for shape, _ in specs for d in shape if isinstance(d, padding.Dim)]
    samples = [oracle.sample(specs, dict(zip(dims, s, strict=True))) for s in sizes]

    @jax.enable_x64(False)
    def in_32_bits(*args):
        return jax.tree.map(jnp.asarray, fn(*args))

    def padded(args):
        return padding.expand(in_32_bits, *args)

    with jax.enable_x64(True):  # As in a program.
        traced, consts = jaxprs.trace(padded, samples[0][1])
        run = oracle.compiled(functools.partial(traced, consts), samples[0][1])
    for eqn in jaxprs.walk(traced.jaxpr):
        assert all(v.aval.dtype.itemsize < 8 for v in eqn.outvars), eqn
    for plain, args in samples:
        expected = in_32_bits(*map(jnp.asarray, plain))
        oracle.assert_same(jax.device_get(run(args)), expected, tolerance=0)


def caught_len(x):
    with contextlib.suppress(Exception):
        return len(x)
    return -1


ANY_BOUND = {
    "types": lambda n: [
        np.isscalar(n),
        isinstance(n, int),
        isinstance(n, numbers.Integral),
        isinstance(n / 2, float),
        isinstance(n / 2, jax.Array),
        copy.deepcopy(n) == n,
    ],
    "fraction": lambda n: [(jnp.arange(n) < f * n).sum() for f in (0.6, 0.7, 0.1)],
    "floats": lambda n: [n / 41, 1 / n, n**0.5, n**-2, 0.1 * n - n / 10, -(n / 3) % 2],
    "float functions": lambda n: [n // 0.1, round(n / 7, 2), abs(2.5 - n), 0.9**n],
    "numpy": lambda n: [np.sqrt(2) * n, np.ceil(0.7 * n), np.float32(0.1) * n],
    "numpy arrays": lambda n: [
        np.array([0.6, 0.7]) * n * 10,
        n // np.array([[2], [3]]) + np.arange(2),
        np.sqrt(np.array([0.1, 7.0]) / n) * jnp.ones(2),
        jnp.where(np.arange(30) < n, 1, 0),
    ],
    "floats in jax": lambda n: [
        jnp.maximum(n / 3, 1),
        jnp.full(2, n / 3),
        jnp.array([n / 3, 1]),
        jnp.float16(2) * (n / 4),
        (n / 4) * jnp.ones(2, jnp.bfloat16),
        jnp.where(jnp.arange(2) > 0, n / 3, 0),
        jnp.ones(2).at[0].set(n / 3),
        jnp.int32(n * 0.7),
        lax.add(n / 4, 1.0),
        lax.fori_loop(0, 2, lambda _, x: 2 * x, n / 4),
        jax.jit(lambda x: x)(n / 3),
        jax.grad(lambda w: w * (n / 3))(1.0),
    ],
    "large": lambda n: [
        6 / (n * (n * n - 1) + 1),
        n**3 // 1000,
        (n + 5) ** 13 % 1009,
        n * 2**31 // (2**30 + 1),
        n * 10**9 > 3 * 10**9,
    ],
    "integers": lambda n: [n // 3, -n // 3, abs(n - 9), +n, round(n), math.ceil(n)],
    "shifts": lambda n: [n << 2, n >> 1, (n << 33) >> 32, ~n, n & 3],
    "ranges": lambda n: [5 if n > 9 else 2, n == 25, max(n, 4), min(n, 100), n < 2.5],
    "members": lambda n: [n in (1, 25), 3 < 0.5 * n <= 12.5, math.ceil(n / 500)],
    "arrays": lambda n: [n < jnp.arange(3), n == jnp.int32(25), n / jnp.float32(1)],
}


@pytest.mark.parametrize("name", oracle.marking(ANY_BOUND, {"fraction"}))
def test_arithmetic_at_any_bound(name):
    sizes = [[n] for n in (1, 3, 10, 25, 41, 2000, 2048)]
    check(lambda x: ANY_BOUND[name](x.shape[0]), [floats(LONG)], sizes)


EACH_SIZE = {
    "keys": lambda n: [{1: 7, 2: 5}.get(n, 3), len({n, 3}), n in {2: 0}, hash(n)],
    "float key": lambda n: {1.5: 7}.get(n / 2, 3),
    "cache": lambda n: functools.cache(lambda size: size + 1)(n),
    "rounding": lambda n: [int(0.8 * n), round(n / 2), math.ceil(n / 3), round(n, -1)],
    "math": lambda n: [math.sqrt(n), math.log(n), float(n), math.comb(n, 2)],
    "powers": lambda n: [2**n, 2 ** (40 + n) // 2**40, pow(n, 3, 5)],
    "bits": lambda n: [n ^ 1, n | 2, 1 << n, n.bit_length()],
    "text": lambda n: [int(str(n)), int(f"{n:03d}"), len(f"{n / 3}")],
    "numpy array": lambda n: (np.array([0.6, 0.7]) * n * 10).astype(np.int32),
    "numpy functions": lambda n: [
        np.shape(np.ones(3) * n),
        np.asarray(np.ones(2) * n).size,
        np.sum(np.arange(4) < n),
        (np.arange(4) * n)[2],
    ],
    "slice": lambda n: jnp.arange(n)[: int(0.8 * n)],
}


@pytest.mark.parametrize("name", EACH_SIZE)
def test_arithmetic_that_needs_each_size(name):
    sizes = oracle.every_size(SHORT)
    check(lambda x: EACH_SIZE[name](x.shape[0]), [floats(SHORT)], sizes)


TWO_SIZES = {
    "array_equal": lambda x, y: jnp.array_equal(x < 9, y < 9),
    "set": lambda x, y: len({x.shape[0], y.shape[0]}),
    "dict": lambda x, y: {x.shape: 1}.get(y.shape, 2),
    "order": lambda x, y: [x.size < y.size, x.shape == y.shape, max(x.size, y.size)],
    "ratio": lambda x, y: [x.size / y.size, x.size % y.size, (x.size + 0.1) * y.size],
    "caught len": lambda x, y: caught_len(x),
}


@pytest.mark.parametrize("name", TWO_SIZES)
def test_two_sizes(name):
    check(TWO_SIZES[name], [ints(SHORT), ints(OTHER)], oracle.every_size(OTHER, OTHER))


def test_len_of_one_axis_leaves_the_other_a_symbol():
    check(lambda x: x.sum() // len(x), [ints(OTHER, LONG)], [(1, 9), (3, 2000)])


def test_results_of_different_ranges_have_different_dims():
    def dims(threshold):
        def fn(x):
            return jnp.ones(2 if x.shape[0] > threshold else 3)

        _, [x] = oracle.sample([floats(LONG)], {LONG: 2})
        return jax.eval_shape(lambda: padding.call(fn, x)).dims

    assert dims(5) == dims(5) != dims(6)


@pytest.mark.parametrize(
    "fn, bad, message",
    [
        (lambda x: 1 / (x.shape[0] - 1), 1, "division"),
        (lambda x: 7 // (x.shape[0] - 3), 3, "division"),
        (lambda x: x[2:].max(), 2, "zero-size"),
        (lambda x: (x + jnp.arange(2040)[: x.shape[0]]).sum(), 2041, "shapes"),
    ],
)
def test_a_size_that_python_rejects_fails_only_when_it_occurs(fn, bad, message):
    [plain], padded = oracle.sample([ints(LONG)], {LONG: 2040})
    _, result, failure = oracle.discharged(fn, *padded)
    assert failure is None and result.item() == fn(plain)
    _, padded = oracle.sample([ints(LONG)], {LONG: bad})
    assert message in oracle.discharged(fn, *padded)[2]


@pytest.mark.parametrize("fn", [lambda n: jnp.float32(n**3), lambda n: int(0.8 * n)])
def test_what_cannot_be_exact_is_not_compiled(fn):
    _, [x] = oracle.sample([floats(LONG)], {LONG: 2})
    with pytest.raises(errors.NotCompilableError):
        padding.call(lambda x: fn(x.shape[0]), x)


def test_64_bits_if_the_user_asks():
    def fn(x):
        return x.shape[0] ** 5, 0.1 * x.shape[0]

    with jax.enable_x64(True):
        oracle.check(fn, floats(LONG), tolerance=0)
