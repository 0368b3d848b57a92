"""Convolutions skip zeros where that pays, and lose no NaN by it."""

import ctypes
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.kernels import cases
from tests.passes.kernels.test_kernels import (  # noqa: F401
    IMAGES,
    RNG,
    loaded,
    pytestmark,
    run,
    whole,
)
from tff_xla._src.passes import kernels
from tff_xla._src.passes.kernels import library, sparse


def convolve(x, w, padding="VALID"):
    return lax.conv_general_dilated(x, w, (1, 1), padding, None, None, IMAGES)


def pool(y):
    return lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def reshaped_pool(y):
    images, height, width, channels = y.shape
    # Ties would share a cotangent, in fractions that round.
    y += np.arange(height * width, dtype=np.float32).reshape(1, height, width, 1) / 1024
    return y.reshape(images, height // 2, 2, width // 2, 2, channels).max((2, 4))


def gradients(after):
    def fn(x, w):
        y, pull_back = jax.vjp(lambda x, w: after(convolve(x, w)), x, w)
        return pull_back(jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 5 - 2)

    return fn


@pytest.mark.parametrize(
    ("after", "calls"),
    [
        (lambda y: pool(jax.nn.relu(y)), 2),
        (lambda y: jax.nn.relu(pool(y)), 2),
        (lambda y: pool(jnp.maximum(y, 0)), 2),
        (lambda y: pool(jax.nn.leaky_relu(y, 0.5)), 2),
        (reshaped_pool, 2),
        (lambda y: pool(y - y.sum(3, keepdims=True)), 0),
        (jnp.square, 0),
    ],
    ids=["relu", "relu last", "maximum", "leaky", "reshaped", "normalized", "no pool"],
)
def test_which_gradients_skip_zeros(after, calls, monkeypatch):
    # What pays depends on the width of a vector. These are the choices for AVX2.
    monkeypatch.setattr(sparse, "_LANES", dict.fromkeys(library.INSTRUCTION_SETS, 8))
    program = cases.compare(gradients(after), whole(4, 14, 14, 32), whole(3, 3, 32, 64))
    assert cases.called(program).count("sparse_product") == calls


@pytest.mark.parametrize("odd", [np.nan, np.inf])
@pytest.mark.parametrize("factor", ["images", "weights"])
def test_zero_times_what_is_not_finite_shows(factor, odd):
    x, w, g = whole(3, 8, 8, 35), whole(3, 3, 35, 6), whole(3, 6, 6, 6)
    (x if factor == "images" else w)[1, 2, 3, 4] = odd

    def fn(x, w, g):
        return jax.vjp(convolve, x, w)[1](jax.nn.relu(g))

    with cases.everywhere():
        assert (
            cases.called(cases.with_kernels(fn, x, w, g)).count("sparse_product") == 2
        )
        got = run(fn, x, w, -abs(g))
    dx, dw = np.zeros_like(x), np.zeros_like(w)
    with np.errstate(invalid="ignore"):
        for i, j in np.ndindex(3, 3):
            dx[:, i : i + 6, j : j + 6] += (0 * w[i, j]).sum(1)
            dw[i, j] += (0 * x[:, i : i + 6, j : j + 6]).sum((0, 1, 2))[:, None]
    assert np.isnan(dw if factor == "images" else dx).any()
    jax.tree.map(np.testing.assert_array_equal, list(got), [dx, dw])


def test_a_step_of_sgd_updates_the_weights_in_place():
    def loss(weights, x):
        hidden = jax.nn.relu(convolve(x, weights[0]))
        return pool(jax.nn.relu(convolve(hidden, weights[1]))).sum()

    def train(steps, x, *weights):
        def step(_, weights):
            slopes = jax.grad(loss)(weights, x)
            return [w - 2 * g for w, g in zip(weights, slopes, strict=True)]

        return lax.fori_loop(0, steps, step, list(weights))

    args = np.int32(1), whole(4, 12, 12, 4), whole(3, 3, 4, 32), whole(3, 3, 32, 64)
    program = cases.compare(train, *args)
    assert cases.called(program).count("sparse_product") >= 2
    text = program.lower().compile().as_text()
    [body] = (part for part in text.split("\n\n") if "custom-call(" in part)
    assert not re.search(r"= f32\[(3,3|4,10,10),\d+(,\d+)?\]\S* (copy|fusion)\(", body)


def test_blank_parts_of_an_image_stay_zeros_and_ties():
    x = np.zeros((3, 12, 12, 70), np.float32)
    x[:, :2, :2] = x[:, 6:8, 6:8] = RNG.normal(size=(2, 2, 70))
    w = RNG.normal(size=(3, 3, 70, 40)).astype(np.float32)

    def fn(x, w):
        return convolve(jax.nn.relu(x), w, "SAME")

    with cases.everywhere():
        assert cases.called(cases.with_kernels(fn, x, w)).count("sparse_product") == 1
        [y] = np.asarray(run(fn, x, w))
    np.testing.assert_allclose(y, fn(x, w), atol=1e-4)
    np.testing.assert_array_equal(y[:, :3, :3], y[:, 6:9, 6:9])
    assert not y[:, 10:].any()


def test_a_long_sum_stays_exact():
    x = np.full((16, 256, 256, 1), 0.1, np.float32)

    def fn(x, w):
        return jax.vjp(lambda w: convolve(x, w), w)[1](jax.nn.relu(x + 0.9))

    with cases.everywhere():
        [got] = run(fn, x, whole(1, 1, 1, 1))
    np.testing.assert_allclose(got, 0.1 * 2**20, rtol=3e-6)


def test_no_bit_depends_on_the_number_of_threads():
    shapes = (9, 8, 8, 40), (3, 3, 40, 70)
    args = [RNG.normal(size=shape).astype(np.float32) for shape in shapes]
    with cases.everywhere():
        compiled = cases.with_kernels(gradients(pool), *args).lower().compile()
    set_cores = library._load(kernels.status().instruction_set).tff_xla_set_cores
    results = []
    try:
        for cores in (1, 2, 7):
            set_cores(ctypes.c_int(cores))
            results.append(jax.device_get(compiled(*args)))
    finally:
        set_cores(kernels.cores())
    for other in results[1:]:
        jax.tree.map(np.testing.assert_array_equal, other, results[0])


def test_a_plan_that_does_not_fit_is_refused():
    x, g, slide = whole(2, 4, 4, 3), whole(2, 3, 3, 5), [4, 3, 2, 1, 0]
    plan = [1, 0, 1, *[0] * 7, 1, 2, 3, 5, *slide, *slide, 0, 30, 15, 5, 1, 0]

    def call(plan):
        return library.call("sparse_product", [x, g], (2, 2, 3, 5), plan)

    [want] = jax.vjp(lambda w: convolve(x, w), whole(2, 2, 3, 5))[1](g)
    np.testing.assert_array_equal(call(plan), want)
    wrong = [[*plan[:i], 2**30, *plan[i + 1 :]] for i in range(11, len(plan))]
    for each in (*wrong, plan[:5], plan[:-1]):
        with pytest.raises(Exception, match="plan does not fit"):
            call(each).block_until_ready()


def test_a_window_that_is_the_transposed_result_of_another_convolution():
    def fn(x, y, w):
        window = convolve(jax.nn.relu(y), w).transpose(1, 0, 2, 3)
        return convolve(jax.nn.relu(x), window)

    args = whole(2, 6, 6, 5), whole(1, 5, 7, 4), whole(3, 3, 4, 8)
    with cases.everywhere():
        assert cases.called(cases.compare(fn, *args)).count("sparse_product") == 2
