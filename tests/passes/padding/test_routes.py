"""What no rule covers is still exact, or says why it is not compiled."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.passes.padding import oracle
from tests.passes.padding.oracle import B, T, floats, ints
from tff_xla._src.base import errors
from tff_xla._src.passes import effects, padding

SMALL = padding.Dim("small", 3)
EMPTY = padding.Dim("maybe empty", 3, may_be_empty=True)
HUGE = padding.Dim("huge", 300)


def swallowing(x):
    with contextlib.suppress(Exception):
        if x.shape[0] > 1:
            return x.sum()
    return -x.sum()


PYTHON = {
    "len": lambda x: x / len(x),
    "greater": lambda x: x - x.mean() if x.shape[0] > 1 else x,
    "equal": lambda x: x * (2 if x.shape[0] == 1 else 3),
    "unequal": lambda x: x * (2 if x.shape[0] != 3 else 3),
    "equal float": lambda x: x * (2 if x.shape[0] == 2.0 else 3),
    "shape": lambda x: x * (2 if x.shape == (3, 2) else 3),
    "truth": lambda x: x * (2 if x.shape[0] % 2 else 3),
    "tuple": lambda x: x * (2 if x.shape[0] in (1, 7) else 3),
    "set": lambda x: x * (2 if x.shape[0] in {1, 7} else 3),
    "jitted": jax.jit(lambda x: x * (2 if x.shape[0] == 1 else 3)),
    "swallowed": swallowing,
    "loop": lambda x: sum(x[i] * i for i in range(x.shape[0])),
    "permutation": lambda x: jax.random.permutation(jax.random.key(0), x),
    "shapes differ": lambda x: (x[: len(x) // 2], jnp.ones((len(x) ** 2, 2)), x.T),
    "scan": lambda x: lax.associative_scan(jnp.add, x),
}


@pytest.mark.parametrize("name", PYTHON)
def test_python_may_use_the_size(name):
    sizes = oracle.every_size(SMALL)
    oracle.check(PYTHON[name], floats(SMALL, 2), route="function", sizes=sizes)


def test_questions_with_one_answer_keep_the_rules():
    def fn(x, y):
        assert x.shape == y.shape and x.size >= y.size
        assert x.shape[0] and x.shape[0] != 6 and x.shape[0] <= 5
        return x + y

    oracle.check(fn, floats(B), floats(B))


def test_other_symbolic_sizes_are_left_alone():
    oracle.check(jnp.sum, floats(B))
    [n] = jax.export.symbolic_shape("n")
    assert n != 1 and n % 2


def test_function_route_with_two_dims_under_vmap():
    def fn(x, y):
        return jnp.concatenate([x, y]) * len(x), y

    specs, sizes = (floats(SMALL), floats(EMPTY)), oracle.every_size(EMPTY, SMALL)
    oracle.check(fn, *specs, route="function", sizes=sizes, mapped=True)


EQUATIONS = {
    "fft": lambda x: jnp.fft.fft(x, axis=0),
    "cholesky": lambda x: jnp.linalg.cholesky(x @ x.T + jnp.eye(x.shape[0])),
    "rbg": lambda x: jax.random.uniform(jax.random.key(0, impl="rbg"), x.T.shape),
    "global pool": lambda x: lax.reduce_window(
        x, 0.0, lax.add, x.shape, (1, 1), "VALID"
    ),
    "callback": lambda x: jax.pure_callback(
        lambda x: np.asarray(x)[::-1], jax.ShapeDtypeStruct(x.shape, x.dtype), x
    ),
}


@pytest.mark.parametrize("name", EQUATIONS)
def test_equation_without_a_rule(name):
    sizes = oracle.every_size(SMALL)
    oracle.check(EQUATIONS[name], floats(SMALL, 2), route="equation", sizes=sizes)


def test_old_threefry_takes_exact_sizes():
    def fn(x):
        return jax.random.bits(jax.random.key(0), x.shape)

    with jax.threefry_partitionable(False):
        oracle.check(fn, floats(SMALL), route="equation")


def test_callbacks_see_only_real_rows():
    seen = []

    def fn(x):
        jax.debug.callback(seen.append, x)
        lax.map(lambda row: jax.debug.callback(seen.append, row), x)

    [plain], [padded] = oracle.sample([floats(B)], {B: 2})
    jax.jit(lambda x: padding.call(fn, x))(padded)
    jax.effects_barrier()
    assert sorted(np.hstack(seen)) == sorted([*plain, *plain])


@pytest.mark.parametrize(
    "fn, error, message",
    [
        (jnp.fft.fft, errors.NotCompilableError, "`fft` works along an axis"),
        (lambda x: x / len(x), errors.NotCompilableError, r"`x.shape\[0\]` for `len"),
        (lambda x: x @ jnp.ones(7), TypeError, "300"),
    ],
)
def test_too_many_sizes(fn, error, message):
    with pytest.raises(error, match=message):
        padding.call(fn, *oracle.sample([floats(HUGE)], {HUGE: 2})[1])


def unsupported_when_short(x):
    if len(x) == 1:
        raise NotImplementedError("short")
    return x


@pytest.mark.parametrize(
    "fn, error, message",
    [
        (lambda x: x if len(x) > 1 else x[0], errors.NotCompilableError, "rank"),
        (lambda x: x if len(x) > 1 else [x], errors.NotCompilableError, "structure"),
        (lambda x: x if len(x) > 1 else x > 0, errors.NotCompilableError, "dtype"),
        (lambda x: x @ jnp.ones(7), TypeError, r"\(3,\)"),
        (unsupported_when_short, NotImplementedError, "short"),
    ],
)
def test_errors_while_tracing(fn, error, message):
    with pytest.raises(error, match=message):
        padding.call(fn, *oracle.sample([floats(SMALL)], {SMALL: 2})[1])


@pytest.mark.parametrize(
    "fn, dim, good, bad, message",
    [
        (lambda x: x.reshape(2, -1), SMALL, 2, 3, "reshape"),
        (jnp.max, EMPTY, 2, 0, "zero-size"),
    ],
)
def test_a_bad_size_fails_only_when_it_occurs(fn, dim, good, bad, message):
    [plain], padded = oracle.sample([floats(dim)], {dim: good})
    _, result, failure = oracle.discharged(fn, *padded)
    assert failure is None
    oracle.assert_same(result, fn(plain))
    _, padded = oracle.sample([floats(dim)], {dim: bad})
    assert message in oracle.discharged(fn, *padded)[2]


def test_padding_trips_no_check_and_draws_nothing():
    def fn(x):
        effects.check(jnp.isfinite(x), "all rows")

        def step(row):
            effects.check(jnp.isfinite(row), "one row")
            return effects.fresh_bits()

        return lax.map(step, x)

    state, _, failure = oracle.discharged(fn, *oracle.sample([floats(B)], {B: 2})[1])
    assert (failure, state.draws) == (None, 2)
    bad = oracle.pad(np.float32([1, np.inf]), [B])
    assert oracle.discharged(fn, bad)[2].splitlines()[0] == "all rows"


def test_empty_axes():
    def fn(x, i):
        return (
            x.mean(0),
            x[1:],
            x.ravel(),
            jnp.concatenate([x[:, 0], i]),
            i.shape[0] * 1.0,
        )

    other = padding.Dim("other", 2, may_be_empty=True)
    specs, sizes = (floats(EMPTY, 2), floats(other)), oracle.every_size(EMPTY, other)
    oracle.check(fn, *specs, sizes=sizes, mapped=True)


def test_dims_of_results():
    def fn(x):
        b = x.shape[0]
        return x.T, x.ravel(), jnp.ones(b * T.bound % 7), x[1:], jnp.ones(6 - b)

    _, [x] = oracle.sample([ints(B, T)], {B: 2, T: 3})
    same, flat, cyclic, tail, falling = jax.eval_shape(lambda: padding.call(fn, x))
    assert same.dims == (T, B)
    assert [y.dims[0].bound for y in (flat, cyclic, tail, falling)] == [20, 6, 4, 5]
    assert tail.dims[0].may_be_empty and not flat.dims[0].may_be_empty
    assert jax.eval_shape(lambda: padding.call(jnp.ravel, x)).dims == flat.dims
    assert jax.eval_shape(lambda: padding.call(lambda x: x * len(x), x)).dims == (B, T)


def test_bound_of_one():
    one = padding.Dim("one", 1)

    def fn(x):
        return x * (2 if x.shape[0] == 1 else 3), x[1:], x[1:].sum(), x[1:].ravel()

    oracle.check(fn, floats(one, 2), sizes=[[1]])
