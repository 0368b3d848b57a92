"""Compares a padded call with plain JAX on the unpadded input."""

import contextlib
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tff_xla._src.passes import effects, padding
from tff_xla._src.passes.padding import cases, exact_sizes, ranges

B = padding.Dim("rows [0]", 5)
T = padding.Dim("time", 4)
# Compiler options for little optimisation, which is most of a test's time.
QUICKLY = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def marking(cases, slow):
    """Returns the cases for `parametrize`, with those in `slow` marked so."""
    return [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in cases]


def floats(*shape):
    return shape, np.float32


def ints(*shape):
    return shape, np.int32


def pad(x, dims):
    """Pads with NaN, or with integers that are in range or far out of it."""
    dims = tuple(d if isinstance(d, padding.Dim) else None for d in dims)
    shape = [d.bound if d else n for d, n in zip(dims, x.shape, strict=True)]
    inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    garbage = np.array([np.nan] if inexact else [1, 99999, -77, 0, 2])
    data = np.resize(garbage, shape).astype(x.dtype)
    data[tuple(map(slice, x.shape))] = x
    if not any(dims):
        return data
    sizes = tuple(d and np.int32(n) for d, n in zip(dims, x.shape, strict=True))
    return padding.Padded(data, sizes, dims)


def sample(specs, sizes, seed=0):
    """Returns arguments of the given sizes, plain and padded."""
    rng = np.random.default_rng(seed)
    plain = []
    for dims, dtype in specs:
        shape = [sizes.get(d, d) for d in dims]
        inexact = jnp.issubdtype(dtype, jnp.inexact)
        x = rng.normal(size=shape) if inexact else rng.integers(0, 3, shape)
        plain.append(np.asarray(x).astype(dtype))
    return plain, [pad(x, dims) for x, (dims, _) in zip(plain, specs, strict=True)]


def assert_same(actual, expected, tolerance=2e-5):
    leaves, tree = jax.tree.flatten(actual, is_leaf=padding.is_padded)
    assert tree == jax.tree.structure(expected)
    for got, want in zip(leaves, jax.tree.leaves(expected), strict=True):
        got = got.cropped() if padding.is_padded(got) else got
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
            got, want = map(jax.random.key_data, (got, want))
        if jnp.issubdtype(want.dtype, jnp.inexact):
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)
        elif want.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(got, want)


@contextlib.contextmanager
def expect_route(route):
    """Checks the slowest route taken: "rules", "equation" or "function"."""
    exact_cases = cases.Function._exact_cases
    pieces, real_cut = [], ranges.cut

    def cut(*args):
        pieces.append(len(found := real_cut(*args)))
        return found

    with (
        mock.patch.object(
            exact_sizes, "switch", side_effect=exact_sizes.switch
        ) as equation,
        mock.patch.object(
            cases.Function, "_exact_cases", autospec=True, side_effect=exact_cases
        ) as function,
        mock.patch.object(ranges, "cut", side_effect=cut),
    ):
        yield
    if function.called:
        assert route == "function", function.call_args.args[1]
    elif max(pieces, default=1) > 1:
        assert route == "function"
    elif equation.called:
        assert route == "equation", equation.call_args.args[0].name
    else:
        assert route == "rules"


def compiled(fn, *args):
    return jax.jit(fn).lower(*args).compile(QUICKLY)


def check(
    fn, *specs, route="rules", sizes=None, mapped=False, quick=False, tolerance=2e-5
):
    """Checks `fn` on padded arguments, by default at their least and a middle size."""
    dims = sorted(
        {d for shape, _ in specs for d in shape if isinstance(d, padding.Dim)}
    )
    least, middle = [1] * len(dims), [d.bound - 1 for d in dims]
    sizes = sizes or ([middle] if quick else [least, middle])
    samples = [sample(specs, dict(zip(dims, each, strict=True))) for each in sizes]
    inputs = [padded for _, padded in samples]

    def padded_fn(args):
        return padding.expand(fn, *args)

    with expect_route(route):
        if mapped:
            stacked = jax.tree.map(lambda *xs: np.stack(xs), *inputs)
            out = jax.device_get(compiled(jax.vmap(padded_fn), stacked)(stacked))
            outputs = [
                jax.tree.map(lambda x, i=i: x[i], out) for i in range(len(sizes))
            ]
        else:
            outputs = list(map(compiled(padded_fn, inputs[0]), inputs))
    for (plain, _), output in zip(samples, outputs, strict=True):
        expected = compiled(fn, *plain)(*plain)
        assert_same(jax.device_get(output), jax.device_get(expected), tolerance)


def every_size(*dims):
    ranges = [range(0 if d.may_be_empty else 1, d.bound + 1) for d in dims]
    return list(itertools.product(*ranges))


def with_gradient(fn):
    """Adds the gradient of a weighted sum of the results, for the first argument."""

    def loss(*args):
        out = fn(*args)
        inexact = [y for y in jax.tree.leaves(out) if y.dtype == np.float32]
        return sum(jnp.sin(y).sum() for y in inexact) + 0.0, out

    return jax.grad(loss, has_aux=True)


def discharged(fn, *args):
    """Returns the state after a compiled call, its result, and its failure or None."""
    failures = effects.Failures()

    def pure(*args):
        state = effects.initial_state(jnp.zeros(4, np.uint32), 0, 0)
        return effects.discharge(lambda: padding.expand(fn, *args), state, failures)

    with jax.enable_x64(True):
        state, result = compiled(pure, *args)(*args)
    code = int(state.failure)
    return state, result, failures.message(code) if code else None
