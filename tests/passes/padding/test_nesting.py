"""Calls inside loops inside an `expand`, differentiated and mapped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.padding import oracle, programs
from tests.passes.padding.oracle import B, T, floats
from tff_xla._src.base import jaxprs
from tff_xla._src.passes import effects, padding

EMPTY = padding.Dim("maybe empty", 3, may_be_empty=True)
W = np.float32([[0.5, -1.0], [0.25, 0.75]])


def batches(dim, sizes):
    """Returns a list of plain batches, and the same padded and stacked."""
    pairs = [oracle.sample([floats(dim, 2)], {dim: n}, seed=n) for n in sizes]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *(p for _, [p] in pairs))
    return [x for [x], _ in pairs], stacked


def fold(step, carry, data):
    if isinstance(data, list):
        for x in data:
            carry = step(carry, x)
        return carry
    return lax.scan(lambda c, x: (padding.call(step, c, x), None), carry, data)[0]


def loss(w, x):
    y = jnp.tanh(x @ w)
    return jnp.sum(jax.nn.relu(y) * y) / (x.shape[0] + 1)


def sgd(w, x):
    return w - 0.1 * jax.grad(loss)(w, x)


def trained(w, data, step=sgd):
    return jnp.sum(fold(step, w, data) ** 2)


def strided(w, x):
    return w * jnp.sin(programs.conv(x[None], jnp.stack([w, w, w]), 2)).sum()


@jax.custom_jvp
def scaled(x):
    return x


scaled.defjvp(lambda p, t: (p[0], t[0] * (2 if t[0].shape[0] == 1 else 3)))

TRANSFORMS = {
    "plain": trained,
    "grad": jax.grad(trained),
    "jvp": lambda w, data: jax.jvp(lambda w: trained(w, data), [w], [w]),
    "hessian": jax.hessian(trained),
    "vmap": lambda w, data: jax.vmap(jax.grad(trained), (2, None))(
        jnp.stack([w, -w], 2), data
    ),
    "axis name": lambda w, data: jax.vmap(
        lambda w: trained(w, data, lambda w, x: lax.pmean(sgd(w, x), "i")),
        axis_name="i",
    )(jnp.stack([w, -w])),
    "remat": jax.grad(jax.checkpoint(trained)),
    "closure": jax.grad(lambda w, data: fold(lambda s, x: s + loss(w, x), 0.0, data)),
    "custom vjp": jax.grad(
        lambda w, data: fold(
            lambda s, x: s + jnp.sin(programs.centre_gradient(x @ w)).sum(), 0.0, data
        )
    ),
}
SLOW = {"axis name", "custom vjp", "hessian", "remat", "len", "joined", "mapped"}
NEED_EXACT_SIZES = {
    "len": lambda w, x: sgd(w, x) * len(x),
    "late failure": strided,
    "late test": lambda w, x: w * scaled(x @ w).sum(),
}


def check(fn, dim=B, sizes=(1, 4), route="rules"):
    plain, stacked = batches(dim, sizes)

    def expanded(w, data):
        return padding.expand(lambda: fn(w, data))

    with oracle.expect_route(route):
        lowered = jax.make_jaxpr(expanded)(W, stacked)
    assert not any("tff_xla" in eqn.primitive.name for eqn in jaxprs.walk(lowered))
    actual = oracle.compiled(expanded, W, stacked)(W, stacked)
    oracle.assert_same(actual, oracle.compiled(fn, W, plain)(W, plain))


@pytest.mark.parametrize("name", oracle.marking(TRANSFORMS, SLOW))
def test_transformed_loop(name):
    check(TRANSFORMS[name])


@pytest.mark.slow
def test_gradient_through_empty_batches():
    check(jax.grad(trained), EMPTY, (0, 2))


@pytest.mark.parametrize("name", oracle.marking(NEED_EXACT_SIZES, SLOW))
def test_gradient_at_exact_sizes(name):
    gradient = jax.grad(lambda w, data: trained(w, data, NEED_EXACT_SIZES[name]))
    check(gradient, padding.Dim("pair", 2), (1, 2), route="function")


def test_mapped_sizes():
    def total(w, data):
        if isinstance(data, list):
            return sum(loss(w, x) for x in data)
        return jax.vmap(lambda x: padding.call(loss, w, x))(data).sum()

    check(jax.grad(total))


def test_cotangent_of_padding_is_zero():
    [plain], [x] = oracle.sample([floats(B, 2)], {B: 2})

    def total(data):
        return padding.call(loss, W, padding.Padded(data, x.sizes, x.dims))

    gradient = padding.expand(jax.grad(total), x.data)
    np.testing.assert_allclose(gradient[:2], jax.grad(loss, 1)(W, plain), rtol=1e-5)
    np.testing.assert_array_equal(gradient[2:], 0)


OUTER = {
    "carried": lambda y, data: fold(
        lambda y, x: y + (y @ x.T).mean(1)[:, None], y, data
    ),
    "closed over": lambda y, data: fold(lambda s, x: s + (y @ x.T).var(), 0.0, data),
    "joined": lambda y, data: fold(
        lambda s, x: s + jnp.concatenate([y, x])[::2].mean(), 0.0, data
    ),
    "mapped": lambda y, data: jax.vmap(lambda row: trained(W * row, data))(y),
}


@pytest.mark.parametrize(
    "name", oracle.marking([*OUTER, "inner len", "outer len"], SLOW)
)
def test_outer_symbols(name):
    exact = {
        "inner len": lambda y, data: fold(lambda y, x: y * len(x), y, data),
        "outer len": lambda y, data: fold(lambda y, x: y * len(y) + x.sum(), y, data),
    }
    fn = oracle.with_gradient((OUTER | exact)[name])
    # The same `Dim` inside and outside, with different sizes.
    dim = padding.Dim("rows", 3)
    plain, stacked = batches(dim, (1, 3))
    [y], [padded] = oracle.sample([floats(dim, 2)], {dim: 2})

    def expanded(y, data):
        return padding.expand(lambda y: fn(y, data), y)

    with oracle.expect_route("rules" if name in OUTER else "function"):
        actual = oracle.compiled(expanded, padded, stacked)(padded, stacked)
    oracle.assert_same(actual, oracle.compiled(fn, y, plain)(y, plain))


@pytest.mark.parametrize("inner", [padding.call, padding.expand])
def test_inner_results_are_merged(inner):
    def both(x, y):
        return x[:, None] * y, jnp.concatenate([x, y])

    plain, (x, y) = oracle.sample([floats(B), floats(T)], {B: 2, T: 3})
    actual = padding.expand(lambda x: inner(both, x, y), x)
    assert actual[0].dims == (B, T)
    oracle.assert_same(actual, both(*plain))


def test_a_jaxpr_outlives_its_expand():
    [plain], [x] = oracle.sample([floats(B, 2)], {B: 2})
    jitted = jax.jit(lambda w, x: padding.call(loss, w, x))
    padding.expand(lambda: jitted(W, x))
    gradient = padding.expand(lambda: jax.grad(jitted)(W, x))
    oracle.assert_same(gradient, jax.grad(loss)(W, plain))
    oracle.assert_same(jitted(W, x), loss(W, plain))


def test_a_derivative_draws_once():
    _, [x] = oracle.sample([floats(B)], {B: 2})

    def noisy(w, x):
        return w * x.sum() * (effects.fresh_bits()[0] % 100).astype(np.float32)

    def fn():
        return jax.value_and_grad(lambda w: padding.call(noisy, w, x))(np.float32(1))

    state, (value, gradient), _ = oracle.discharged(fn)
    assert state.draws == 1
    np.testing.assert_allclose(value, gradient, rtol=1e-6)
