"""Fused loops give what NumPy does, in few passes over memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from tests.passes.kernels import cases
from tests.passes.kernels.test_kernels import loaded, primitives, pytestmark, whole
from tff_xla._src.passes import thresholds
from tff_xla._src.passes.kernels import instructions, library

__all__ = ["loaded", "pytestmark"]

RNG = np.random.default_rng(0)
ODD = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-30])


@pytest.fixture(autouse=True)
def small_steps_too(monkeypatch):
    monkeypatch.setattr(thresholds, "FEWEST_FUSED", 1)
    monkeypatch.setattr(thresholds, "FEWEST_ALL_FUSED", 1)


def fused(fn, *args):
    """Returns the results of `fn`, which is beside a product, and the program."""

    def both(w, *args):
        results = fn(*args)  # A loop whose results are only returned is left to XLA.
        return lax.optimization_barrier(results), w @ w

    program = cases.with_kernels(both, whole(40, 40), *args)
    *results, _ = program.lower().compile()(whole(40, 40), *args)
    assert "loop" in cases.called(program)
    return list(map(np.asarray, results)), program


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got, want)
    known = ~np.isnan(want)
    np.testing.assert_array_equal(np.signbit(got[known]), np.signbit(want[known]))


@pytest.mark.parametrize(
    ("fn", "exact"),
    [
        (jnp.exp, np.exp),
        (jnp.tanh, np.tanh),
        (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
        (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
        (jnp.sqrt, np.sqrt),
        (lambda x: x**-3, lambda x: 1 / (x * x * x)),
    ],
    ids=["exp", "tanh", "logistic", "rsqrt", "sqrt", "power"],
)
def test_functions_are_within_three_ulp(fn, exact):
    small = np.geomspace(1e-10, 12, 50_000)
    x = np.float32([*np.linspace(-87, 88.7, 100_001), *small, *-small])
    (got, odd), _ = fused(lambda x, y: (fn(x), fn(y)), x, ODD)
    with np.errstate(all="ignore"):
        want, want_odd = (np.float32(exact(np.float64(y))) for y in (x, ODD))
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
    np.testing.assert_array_max_ulp(got[np.isfinite(want)], want[np.isfinite(want)], 3)
    np.testing.assert_allclose(odd, want_odd, rtol=3e-7)
    assert_same_bits(odd[:2], want_odd[:2])


def test_zeros_infinities_and_nans():
    def fn(x, y):
        return x + y, x - y, x * y, lax.max(x, y), lax.min(x, y), -x, abs(x), x / y

    x, y = np.meshgrid(ODD[:7], ODD[:7])
    got, _ = fused(fn, x, y)
    zeros, signs = (x == 0) & (y == 0), (np.signbit(x), np.signbit(y))
    with np.errstate(all="ignore"):
        greater = np.where(zeros, np.where(np.all(signs, 0), -0.0, 0), np.maximum(x, y))
        lesser = np.where(zeros, np.where(np.any(signs, 0), -0.0, 0), np.minimum(x, y))
        want = x + y, x - y, x * y, greater, lesser, -x, abs(x), x / y
    for pair in zip(got, want, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    "shape",
    [(3, 50, 4, 8), (2, 9, 32, 2), (5, 3, 2, 383), (2, 1, 7, 5), (2, 70, 3, 11)],
)
def test_operands_that_are_repeated_within_groups(shape):
    def fn(x, groups, columns, flags, wide):
        y = (x - groups) * columns + flags + wide[..., 1:-1]
        return y, y.sum((0, 1)), y.max((2, 3))

    n, rows, count, width = shape
    args = whole(*shape), whole(n, 1, count, 1), whole(rows, 1, width)
    args += whole(rows, count, 1) > 0, whole(n, rows, count, width + 2)
    for got, want in zip(fused(fn, *args)[0], fn(*args), strict=True):
        np.testing.assert_array_equal(got, want)


def test_xla_keeps_the_activations_that_fit_in_a_cache(monkeypatch):
    def fn(x):
        return jnp.tanh(x), jnp.exp(x).sum(1)

    monkeypatch.setattr(thresholds, "FEWEST_ALL_FUSED", 2**12)
    for rows, left in (63, True), (64, False):
        _, program = fused(fn, whole(rows, 64))
        assert ("tanh" in primitives(program)) == left
        assert "exp" not in primitives(program)


def test_a_step_of_adam_is_one_loop_for_each_weight_and_copies_nothing():
    optimizer = optax.adamw(0.01)

    def train(steps, x, *weights):
        def step(_, state):
            weights, moments = state
            gradients = jax.grad(lambda w: (x @ w[0] @ w[1]).sum())(weights)
            updates, moments = optimizer.update(gradients, moments, weights)
            return optax.apply_updates(weights, updates), moments

        return lax.fori_loop(0, steps, step, (weights, optimizer.init(weights)))[0]

    args = [
        np.int32(3),
        *(np.float32(RNG.uniform(1, 2, s)) for s in [(20, 70), (70, 90), (90, 70)]),
    ]
    program = cases.with_kernels(train, *args)
    compiled = program.lower().compile()
    for got, want in zip(compiled(*args), train(*args), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5)
    assert cases.called(program).count("loop") == 2
    [body] = (
        part for part in compiled.as_text().split("\n\n") if "tff_xla_loop" in part
    )
    assert not re.search(r"f32\[\d+,\d+\]\S* copy\(", body)


def test_states_that_start_equal_and_swap():
    def fn(x, w):
        def step(_, state):
            a, b, w = state
            return a + b.reshape(a.shape), (2 * a).reshape(b.shape) - b, w @ w

        return lax.fori_loop(0, 2, step, (x, x.ravel(), w))

    assert "loop" in cases.called(cases.compare(fn, whole(30, 70), whole(40, 40)))


@pytest.mark.parametrize("axes", [(0, 1), (2,), (1, 2)])
def test_a_normalisation_and_its_gradient(axes):
    def loss(x, scale, g):
        return (jax.nn.gelu(jax.nn.standardize(x, axes) * scale) * g).sum()

    args = [np.float32(RNG.normal(size=s)) for s in [(5, 37, 24), 24, (5, 37, 24)]]
    got, program = fused(jax.grad(loss, (0, 1)), *args)
    for pair in zip(got, jax.grad(loss, (0, 1))(*args), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)
    assert not primitives(program) & {"mul", "tanh", "rsqrt"}


def test_the_loss_over_a_vocabulary_has_no_scatter():
    def loss(logits, labels):
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum()

    logits, labels = np.float32(RNG.normal(size=(6, 3000))), RNG.integers(3000, size=6)
    [got], program = fused(jax.grad(loss), logits, np.int32(labels))
    want = np.exp(np.float64(logits))
    want = want / want.sum(1, keepdims=True) - np.eye(3000)[labels]
    np.testing.assert_allclose(got, want, rtol=1e-5)
    assert not primitives(program) & {"exp", "reduce_max"}


@pytest.mark.parametrize("start", [-1, 0, 2, 3])
def test_a_gather_of_one_window(start):
    def fn(x, w):
        numbers = lax.GatherDimensionNumbers((0, 1), (), (1,))
        index = lax.full((1,), start, np.int32)
        return lax.gather(x, index, numbers, (4, 7), mode="fill").sum(0), w @ w

    program = cases.compare(fn, whole(4, 9), whole(40, 40))
    assert ("gather" in primitives(program)) == (start in (-1, 3))


def test_a_value_equals_its_own_maximum():
    """XLA, which rounds otherwise, must not compute it a second time."""

    def fn(x, w):
        y = jnp.tanh(0.3 * x + 0.1)
        return jnp.where(y == y.max(1, keepdims=True), 1.0, 0.0), w @ w

    args = np.float32(RNG.normal(size=(200, 50))), whole(40, 40)
    got, _ = cases.with_kernels(fn, *args).lower().compile()(*args)
    np.testing.assert_array_equal(got, np.eye(50)[args[0].argmax(1)])


def test_a_long_chain_of_operations():
    def fn(x):
        for _ in range(700):
            x = 1 - x
        return x

    x = whole(9, 9)
    np.testing.assert_array_equal(fused(fn, x)[0][0], x)


def test_a_long_chain_of_truth_values():
    def fn(x):
        keep = x > 0
        for limit in range(2, 700):
            keep &= x < limit
        return jnp.where(keep, x, 0)

    x = whole(9, 9)
    np.testing.assert_array_equal(fused(fn, x)[0][0], x == 1)


def test_a_plan_that_does_not_fit_is_refused():
    x, op = whole(3, 4), instructions.Op
    plan = [0, 2, 1, 1, 0, 0, 3, 4, 0, 0, -1, 4, 1, 2, 0, -1, 1, 0]
    plan += [op.LOAD, 0, 0, op.STORE, 1, 0, op.END, 0, 0]
    np.testing.assert_array_equal(library.call("loop", [x], (3,), plan), x.sum(1))
    places = set(range(1, len(plan))) - {10, 15}
    wrong = [[*plan[:i], 2**30, *plan[i + 1 :]] for i in places]
    for each in (*wrong, plan[:5], plan[:-1]):
        with pytest.raises(Exception, match="plan does not fit"):
            library.call("loop", [x], (3,), each).block_until_ready()


def test_a_state_that_is_also_put_in_a_reference():
    def fn(x, w):
        def step(_, state):
            x, _, w = state
            return 2 * x + 1, jax.new_ref(x)[...].sum(), w @ w

        return lax.fori_loop(0, 2, step, (x, np.float32(0), w))

    assert "loop" in cases.called(cases.compare(fn, whole(30, 70), whole(40, 40)))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, mask: mask * x,
        lambda x, mask: x[0] * mask,
        lambda x, mask: mask[0] * x,
        lambda x, mask: jnp.broadcast_to(mask[0], x.shape) * x,
        lambda x, mask: mask.astype(x.dtype).reshape(-1) * x.reshape(-1),
    ],
)
def test_a_mask_hides_a_nan_where_it_does_under_jit(product):
    y = np.arange(64, dtype=np.float32).reshape(8, 8) % 3
    x = np.where(y == 1, y, np.nan)
    with cases.everywhere():
        program = cases.compare(lambda x, y: (product(x, y > 0) + 1, y @ y), x, y)
    assert "loop" in cases.called(program)
