"""A chunk gives each client what its jaxpr gives it alone."""

import contextlib

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from jax import lax

from tests import ways
from tests.passes.padding import oracle
from tff_xla._src.base import jaxprs
from tff_xla._src.passes import batching, targets
from tff_xla._src.passes.pipeline import Pipeline

RNG = np.random.default_rng(0)
COUNTS = np.array([3, 0, 9, 1, 1, 4, 0, 2, 7, 1, 1, 2, 0, 1, 5, 1, 2, 1], np.int32)
SHARED = np.array([1, -2, 3], np.int32)


def compare(fn, shared, rows, accelerator, active=None):
    """Returns the primitives of the chunk's program."""
    first = jax.tree.map(lambda x: x[0], rows)
    traced, consts = jaxprs.trace(fn, shared, first)
    flags = [False] * len(jax.tree.leaves(shared)) + [True] * len(jax.tree.leaves(rows))

    pipeline = Pipeline(targets.ACCELERATOR if accelerator else targets.CPU)

    def chunk(active, *args):
        args = jax.tree.leaves(args)
        return batching.vmap(
            traced.jaxpr, consts, args, flags, active=active, pipeline=pipeline
        )

    program = jax.jit(chunk).trace(active, shared, rows)
    alone = oracle.compiled(fn, shared, first)
    got = jax.device_get(program.lower().compile(oracle.QUICKLY)(active, shared, rows))
    for i in range(len(got[0])) if active is None else np.flatnonzero(active):
        want = alone(shared, jax.tree.map(lambda x, i=i: x[i], rows))
        for a, b in zip(got, jax.tree.leaves(want), strict=True):
            np.testing.assert_array_equal(a[i], b, strict=True)
    return [eqn.primitive.name for eqn in jaxprs.walk(program.jaxpr)]


def nested_loops(w, n):
    return lax.fori_loop(
        0, n, lambda i, w: lax.fori_loop(0, i, lambda j, w: w + j, w), w
    )


def halved(n):
    """It would never end for 0."""
    state = lax.while_loop(lambda s: s[0] != 1, lambda s: (s[0] // 2, s[1] + 1), (n, 0))
    return state[1]


def untaken_branch(w, n):
    return lax.cond(n > 0, lambda: w * halved(n), lambda: w)


def untaken_shared_loop(w, n):
    return lax.cond(n < 0, lambda: halved(w[0] - 1), lambda: 5)


def loop_after_its_end(w, n):
    return lax.fori_loop(0, n, lambda i, w: w + halved(n - i), w)


def shared_loop_in_a_branch(w, n):
    return lax.cond(
        n > 1, lambda: lax.fori_loop(0, w[2], lambda _, x: 2 * x, w), lambda: -w
    )


def own_steps_in_an_untaken_loop(w, n):
    def endless():
        return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0], s[1] + n), (w[0], w))

    return lax.cond(n < 0, lambda: endless()[1], lambda: w)


def scan_of_switches(w, n):
    def step(total, x):
        ways = [lambda: total + x, lambda: total * 2, lambda: total - halved(n + 1)]
        return lax.switch(n + x, ways), (x, total)

    return lax.scan(step, 1, w, reverse=True)


def vmapped_loop(w, n):
    return jax.vmap(lambda x: lax.fori_loop(0, x + n, lambda i, t: t + i, x))(w)


def key_in_the_carry(w, n):
    key = lax.fori_loop(
        0, n, lambda i, key: jax.random.fold_in(key, i), jax.random.key(1)
    )
    return jax.random.bits(key)


def rbg_keys(w, n):
    def draw(impl):
        _, key = jax.random.split(jax.random.key(n, impl=impl))
        return jax.random.randint(jax.random.fold_in(key, w[0]), (2,), 0, 1000)

    return draw("rbg"), draw("unsafe_rbg")


def own_upper_limit(w, n):
    return jax.jit(lax.clamp)(np.int32(0), w[2], n), lax.clamp(np.int32(0), w, n)


def by_platform(w, n):
    return lax.platform_dependent(w * n, cpu=lambda x: x + 1, default=lambda x: x - 1)


def checkpointed_gradient(w, n):
    @jax.checkpoint
    def block(x):
        return lax.cond(n > 2, lambda: x * x, lambda: 3 * x)

    return jax.grad(lambda x: block(block(x)).sum())(w.astype(np.float32))


PROGRAMS = [
    nested_loops,
    untaken_branch,
    untaken_shared_loop,
    loop_after_its_end,
    shared_loop_in_a_branch,
    own_steps_in_an_untaken_loop,
    scan_of_switches,
    vmapped_loop,
    pytest.param(key_in_the_carry, marks=pytest.mark.slow),
    pytest.param(rbg_keys, marks=pytest.mark.slow),
    own_upper_limit,
    by_platform,
    checkpointed_gradient,
]


@pytest.mark.parametrize("accelerator", oracle.marking([False, True], {False}))
@pytest.mark.parametrize("fn", PROGRAMS)
def test_each_client_gets_its_own_result(fn, accelerator):
    active = np.arange(len(COUNTS)) % 7 > 0 if accelerator else None
    with ways.as_if_heavy() if accelerator else contextlib.nullcontext():
        compare(fn, SHARED, COUNTS, accelerator, active)


def test_no_loop_runs_for_a_spare_row():
    compare(lambda _, n: halved(n), SHARED, COUNTS, False, COUNTS > 0)


def test_heavy_loops_go_on_in_smaller_chunks():
    def doubled(w, n):
        return lax.fori_loop(0, n, lambda _, w: 2 * w, w)

    light = compare(doubled, SHARED, COUNTS, True).count("while")
    with ways.as_if_heavy():
        assert compare(doubled, SHARED, COUNTS, True).count("while") > light


@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_heavy_loop_takes_its_first_step_on_shared_weights(steps):
    def moved(shared, n):
        return lax.fori_loop(0, shared[0], lambda i, w: w @ w * n + i, shared[1])

    shared = np.int32(steps), np.int32([[1, -1], [0, 1]])
    assert compare(moved, shared, COUNTS, True).count("dot_general") == 1
    with ways.as_if_heavy():
        assert compare(moved, shared, COUNTS, True).count("dot_general") == 2


def compare_convolution(x, kernel, **options):
    def with_gradients(_, args):
        value, backward = jax.vjp(
            lambda *a: lax.conv_general_dilated(*a, **options), *args
        )
        # The cotangent must differ by client too, or the gradients are not rewritten.
        return value, backward(value % 3 - 1)

    # Small integers make sums that are exact in any order.
    rows = [
        RNG.integers(-2, 3, (2, *shape)).astype(np.float32) for shape in (x, kernel)
    ]
    return compare(with_gradients, (), rows, True)


def test_a_grouped_convolution_whose_kernel_alone_differs_by_client():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())

    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, [1], "SAME", feature_group_count=2, out_sharding=sharding
        )

    x, kernels = RNG.integers(3, size=(1, 2, 4)), RNG.integers(3, size=(3, 2, 1, 2))
    with jax.set_mesh(sharding.mesh):
        compare(convolve, np.float32(x), np.float32(kernels), accelerator=False)


def test_a_convolution_and_its_gradients_become_products():
    options = {"window_strides": [1], "padding": [(2, -1)], "rhs_dilation": [2]}
    left = compare_convolution((3, 2, 8), (4, 2, 3), **options)
    assert "conv_general_dilated" not in left


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(st.data())
def test_convolutions_with_a_kernel_for_each_client(data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank = data.draw(st.sampled_from([2, 2, 1]))
    groups = data.draw(st.sampled_from([1, 1, 1, 2]))
    channels = data.draw(st.sampled_from([1, 3, 16]))
    orders = [tuple(data.draw(st.permutations(range(rank + 2)))) for _ in range(3)]
    options = {
        "window_strides": each(1, 2),
        "padding": list(zip(each(-1, 2), each(0, 2), strict=True)),
        "lhs_dilation": each(1, 2),
        "rhs_dilation": each(1, 2),
        "dimension_numbers": lax.ConvDimensionNumbers(*orders),
        "feature_group_count": groups,
    }
    x = np.array([3, channels * groups, *each(6, 8)])[np.argsort(orders[0])]
    kernel = np.array([4, channels, *each(1, 3)])[np.argsort(orders[1])]

    compare_convolution(x, kernel, **options)


def test_memory_counts_what_is_live_and_differs_by_client():
    def chain(shared, own):
        large = jnp.outer(shared, shared).sum(0)
        return jnp.sin(jnp.sin(jnp.sin(own + large)))

    jaxpr = jax.make_jaxpr(chain)(*np.ones((2, 100), np.float32))
    assert batching.peak_bytes(jaxpr, [False, True]) == 2 * 400
