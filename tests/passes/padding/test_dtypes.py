"""Padding changes no dtype and no weak type, with or without 64 bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.padding import oracle, programs
from tests.passes.padding.oracle import B, T, floats
from tff_xla._src.base import compat
from tff_xla._src.passes import padding

MODES = {"x64": lambda: jax.enable_x64(True), "explicit": compat.allow_explicit_x64}


def moves_and_reduces(x, i):
    low = x - lax.full((), 2**40, x.dtype)
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return (
        lax.reduce_max(low, [0]),
        lax.reduce_min(-low, [0]),
        lax.dot_general(x, x, (((0,), (0,)), ((), ()))),
        lax.rev(low, [0]),
        lax.reshape(low.T, [x.size]),
        lax.concatenate([low, low], 0),
        lax.gather(low, i * lax.full((), 2**32, i.dtype), numbers, (1, 2), mode="clip"),
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_64_bits(mode, dtype):
    with MODES[mode]():
        specs = ((B, 2), dtype), ((B, 1), np.int64)
        oracle.check(moves_and_reduces, *specs, quick=True, tolerance=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pad", "scatters", "unmerge", "strided windows"])
def test_32_bits_under_x64(name):
    with jax.enable_x64(True):
        oracle.check(*programs.PROGRAMS[name], quick=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, jnp.bfloat16, np.complex64])
def test_other_dtypes(dtype):
    def fn(x):
        return x.max(0), x.min(1), x[::-1], x.ravel(), jnp.pad(x, 1), jnp.sort(x, 0)

    oracle.check(fn, ((B, T), dtype), quick=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_size_acts_as_a_python_int(dtype):
    def fn(x):
        b = x.shape[0]
        scales = b, 1.0 / b, b / 2, b**0.5, b**-1, b * 0.1, b // 2, jnp.sqrt(b)
        return [x * s for s in scales], x / b, jnp.float32(0) + b, b + jnp.float32(0), b

    with jax.enable_x64(dtype == np.float64):
        oracle.check(fn, ((B,), dtype), tolerance=4 * np.finfo(dtype).eps)


def test_weak_types_are_kept():
    def fn(x):
        return 1.0, x.shape[0], jnp.full(x.shape, 1.0)[::-1], x.sum()

    _, [x] = oracle.sample([floats(B)], {B: 2})
    one, size, ones, total = padding.call(fn, x)
    assert one.weak_type and size.weak_type and ones.data.weak_type
    assert not total.weak_type


def test_other_arguments_are_untouched():
    table, anything = np.arange(3), object()

    def fn(x, rest):
        assert rest[0] is table and rest[1] is anything
        return x.sum()

    _, [x] = oracle.sample([floats(B)], {B: 2})
    jax.jit(lambda x: padding.call(fn, x, (table, anything)))(x)
    assert padding.call(lambda value: value, anything) is anything
